import csv
import json
import signal
import subprocess
import sys
import time

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from foredraft.cli.job_progress import JobProgress
from foredraft.engine.core import Engine

SCHEMA = (
    '{"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": false}'
)


@pytest.fixture
def job(foredraft, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, content, *flags):
        (tmp_path / name).write_text(content)
        return foredraft("generate", "--model", tiny_llama, "--drafter", "none", "--prompts", name, *flags)

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def test_a_table_becomes_json_and_a_bad_row_fails_alone(job, tmp_path):
    table = 'Review;temperature;reply\n"a; b";hot;1\nshort\n;cold;2\nlast;;3\n'
    outcome = job("in.csv", table, "--template", "Rate {review}", "--schema", SCHEMA, "--out", "out.jsonl")
    first, short, empty, last = lines(tmp_path / "out.jsonl")
    assert (first["Review"], first["temperature"], first["input_reply"]) == ("a; b", "hot", "1")
    assert [list(each["parsed"]) for each in (first, last)] == [["ok"], ["ok"]]
    assert short["error"].startswith("in.csv, line 3: this row has fewer")
    assert empty["error"].startswith("in.csv, line 4: there is nothing")
    assert (outcome.status, outcome.out, "2 failed" in outcome.err) == (2, "", True)


def test_a_template_gives_the_reply_of_the_prompt_written_out(job):
    flags = ["--max-tokens", 4, "--raw"]
    built = job("in.csv", "a,b\n{b},2\n", "--template", '{a} {{b}} {"k": {b}}', *flags)
    assert (built.status, built.out) == (0, job("in.jsonl", json.dumps('{b} {b} {"k": 2}'), *flags).out)


@pytest.mark.parametrize(("reply", "cell"), [("=1+1", "'=1+1"), (" @a", "' @a"), ("-5", "-5")])
def test_a_reply_is_no_formula(job, tmp_path, reply, cell):
    job("in.csv", "text,n\nHi,7\n", f"--choice={reply}", "--out", "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["text"], row["n"], row["reply"]) == ("Hi", "7", cell)


def test_openais_format_is_read_and_written(job, tmp_path):
    chat = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "n": 2, "logprobs": True}
    bodies = {"chat/completions": chat, "completions": {"prompt": "Hi"}, "embeddings": {"input": "Hi"}}
    requests = [json.dumps({"custom_id": url, "url": f"/v1/{url}", "body": body}) for url, body in bodies.items()]
    requests.insert(1, '{"custom_id": "cut", "body": {')
    job("in.jsonl", "\n".join(requests), "--max-tokens", 2, "--out", "out.jsonl")
    chatted, cut, completed, embedded = lines(tmp_path / "out.jsonl")
    assert [len(each.logprobs.content) for each in ChatCompletion(**chatted["response"]["body"]).choices] == [2, 2]
    assert Completion(**completed["response"]["body"]).usage.completion_tokens == 2
    assert "line 2: this is not valid JSON" in cut["error"]["message"]
    assert (embedded["custom_id"], embedded["response"]) == ("embeddings", None)


def test_a_resumed_job_equals_an_unbroken_one_and_repeats_nothing(job, tmp_path, monkeypatch):
    prompts = "".join(json.dumps({"prompt": "Hi", "max_tokens": 9 if n == 1 else 2}) + "\n" for n in range(8))
    flags = ["--temperature", 2, "--max-num-seqs", 2]
    job("in.jsonl", prompts, *flags, "--out", "whole.jsonl")
    assert len({each["reply"] for each in lines(tmp_path / "whole.jsonl")}) > 2
    step, submit, steps, submitted = Engine.step, Engine.submit, iter(range(99)), []

    def interrupted(engine):
        if next(steps) == 5:
            signal.raise_signal(signal.SIGTERM)
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted)
    assert job("in.jsonl", prompts, *flags, "--out", "out.jsonl").status == 143
    assert len(lines(tmp_path / "out.jsonl")) == 1
    monkeypatch.setattr(Engine, "submit", lambda *given, **named: submitted.append(1) or submit(*given, **named))
    outcome = job("in.jsonl", prompts, "--temperature", 2, "--out", "out.jsonl")
    assert len(submitted) < 7
    assert f"resuming: {8 - len(submitted)} of 8" in outcome.err
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_no_other_file_is_touched(job, tmp_path, tiny_hybrid):
    flags = ["--max-tokens", 1, "--out", "out.jsonl"]
    assert job("in.txt", "Hi\n", *flags).status == 0
    (tmp_path / "mine.jsonl").write_text("{}\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for prompts, others, message in [
        ("Ho\n", [], "differs in the prompts"),
        ("Hi\n", ["--system", "Be brief."], "differs in --system"),
        ("Hi\n", ["--kv-cache-dtype", "int8"], "differs in --kv-cache-dtype"),
        ("Hi\n", ["--seed", 1], "differs in --seed"),
        ("Hi\n", ["--model", tiny_hybrid], "differs in the model"),
        ("Hi\n", ["--out", "mine.jsonl"], "no mine.jsonl.job"),
        ("Hi\n", ["--out", "in.txt"], "is the file of prompts"),
        ("Hi\n", ["--out", "new.csv", "--template", "{other}"], "no record can be answered"),
        ("Hi\n", ["--out", "new.csv", "--logit-bias", "9999999=1"], "outside the model's vocabulary"),
    ]:
        outcome = job("in.txt", prompts, *flags, *others)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_log_gets_the_time_left_now_and_then(capsys):
    now = 0
    progress = JobProgress(100, 50, clock=lambda: now)
    for now in range(1, 12):  # noqa: B007 (the clock reads it)
        progress.add([None])
    assert capsys.readouterr().err.splitlines() == [
        "resuming: 50 of 100 records done (50%)",
        "51 of 100 records done (51%), about 0:00:49 left",
        "61 of 100 records done (61%), about 0:00:39 left",
    ]


@pytest.mark.parametrize(
    "kills", [pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.thorough)]
)
def test_a_killed_job_equals_an_unbroken_one(job, tmp_path, tiny_llama, kills):
    table = "id,text\n" + "".join(f"r{n},Review {n}\n" for n in range(200))
    flags = ["--template", "Rate: {text}", "--schema", SCHEMA, "--temperature", "1"]
    assert job("in.csv", table, *flags, "--out", "whole.jsonl").status == 0
    replies = [json.loads(each["reply"]) for each in lines(tmp_path / "whole.jsonl")]
    assert len(replies) == 200
    assert all(each in ({"ok": True}, {"ok": False}) for each in replies)
    out, whole = tmp_path / "out.jsonl", (tmp_path / "whole.jsonl").read_bytes()
    command = [sys.executable, "-m", "foredraft", "generate", "--model", tiny_llama, "--prompts", "in.csv", *flags]
    for kill in range(1, kills + 1):
        with subprocess.Popen([*command, "--out", out, "--max-num-seqs", "3", "--threads", "1"]) as process:
            while process.poll() is None and not (out.exists() and out.stat().st_size > kill * len(whole) // 5):
                time.sleep(0.005)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert out.stat().st_size < len(whole)
    assert job("in.csv", table, *flags, "--out", out).status == 0
    assert out.read_bytes() == whole
