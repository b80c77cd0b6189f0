import json
import subprocess
import sys

import pytest

from foredraft import LLM, SamplingParams
from foredraft.cli.terminal import visible
from tests.support import tiny
from tests.support.engines import REAL_CONFIGS, greedy

FIELDS = (
    "id text token_ids finish_reason prompt_tokens steps accept_length first_token_seconds decode_seconds cached_tokens"
    " content reasoning tool_calls logprobs"
)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, drafter="none")


def user(text):
    return {"role": "user", "content": text}


def test_generate_prints_the_reply_alone_on_standard_output(foredraft, pair, llm):
    expected = llm.chat([user("Hi")], greedy(12)).text + "\n"
    from_argument = foredraft("generate", "Hi", *pair, "--max-tokens", 12)
    assert from_argument[:2] == foredraft("generate", *pair, "--max-tokens", 12, stdin="Hi\n")[:2] == (0, expected)
    assert "accept length" in from_argument.err


def test_json_lines_come_in_input_order_although_a_later_prompt_ends_first(foredraft, pair, llm, tmp_path):
    prompts = {"long": "x" * 250, "first": "one", 7: "x" * 254, "dropped": "two"}
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"id": id, "prompt": p}) + "\n" for id, p in prompts.items()))
    options = ["--prompts", tmp_path / "p.jsonl", "--limit", 3, "--raw", "--json", "--max-tokens", 9]
    lines = [json.loads(line) for line in foredraft("generate", *pair, *options).out.splitlines()]
    assert [line["id"] for line in lines] == ["long", "first", 7]
    assert all(list(line) == FIELDS.split() for line in lines)
    expected = llm.generate(list(prompts.values())[:3], greedy(9))
    assert [(line["token_ids"], line["text"]) for line in lines] == [(c.token_ids, c.text) for c in expected]


def test_chat_remembers_resets_and_outlives_a_bad_turn(foredraft, pair, llm):
    first = llm.chat([user("a")], greedy(6)).text
    second = llm.chat([user("a"), {"role": "assistant", "content": first}, user("b")], greedy(6)).text
    outcome = foredraft("chat", *pair, "--max-tokens", 6, stdin=f"a\n\n{'x' * 300}\nb\n/reset\na\n/exit\nnever\n")
    assert outcome[:2] == (2, f"{first}\n{second}\n{first}\n")
    assert "too long" in outcome.err


def test_chat_takes_the_model_as_an_argument(foredraft, tiny_llama, llm):
    outcome = foredraft("chat", tiny_llama, "--drafter", "none", "--max-tokens", 6, stdin="a\n")
    assert outcome[:2] == (0, llm.chat([user("a")], greedy(6)).text + "\n")


def test_bench_prints_a_column_for_each_concurrency(foredraft, pair, tmp_path):
    (tmp_path / "[bold]p.txt").write_text("one\ntwo\nthree\n")
    options = ["--prompts", tmp_path / "[bold]p.txt", "--concurrency", "1,4,8,16,32", "--max-tokens", 8]
    outcome = foredraft("bench", *pair, *options, "--draft-tokens", 5)
    rows = [line.split() for line in outcome.out.splitlines()]
    assert ["Concurrency", "1", "4", "8", "16", "32"] in rows
    assert ["Tokens", "equal", *["yes"] * 5] in rows
    assert [len(row) for row in rows if row[:2] == ["Accept", "length"]] == [7]
    assert "Accepted at position 5" in outcome.out
    assert "[bold]p.txt, 3 prompts" in outcome.out
    assert all(line.startswith(("note: ", "warning: ")) for line in outcome.err.splitlines())


@pytest.mark.slow
def test_bench_shows_where_a_step_goes_and_draws_a_plot(foredraft, pair, tmp_path):
    (tmp_path / "$a_b$.txt").write_text("one\ntwo\n")
    options = ["--prompts", tmp_path / "$a_b$.txt", "--max-tokens", 12, "--plot", tmp_path / "plot.SVG", "--json"]
    report = json.loads(foredraft("bench", *pair, *options).out)
    (result,) = report["results"]
    plain, drafted = result["plain"], result["drafted"]["step"]
    assert (report["draft_tokens"], plain["step"]["rows"]) == ("auto", 1)
    assert list(drafted["milliseconds"]) == ["draft", "target", "sampling", "python"]
    assert min(drafted["milliseconds"].values()) > 0
    assert 0 < sum(plain["step"]["milliseconds"].values()) * (plain["tokens"] - 2) < 1000 * plain["seconds"]
    assert 0 < plain["step"]["python_milliseconds"] < sum(plain["step"]["milliseconds"].values())
    assert 0 < drafted["bandwidth_share"] < 1
    assert ">$a_b$<" in (tmp_path / "plot.SVG").read_text()


def test_bench_json_without_a_drafter_has_plain_figures_only(foredraft, tiny_llama, tmp_path):
    (tmp_path / "p").write_text("one\ntwo\n")
    options = ["--model", tiny_llama, "--drafter", "none", "--prompts", tmp_path / "p", "--limit", 1, "--max-tokens", 4]
    (result,) = json.loads(foredraft("bench", *options, "--json").out)["results"]
    assert (result["plain"]["tokens"], result["drafted"], result["speedup"]) == (4, None, None)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("chat --backend cuda", "--backend cuda needs a CUDA or ROCm GPU"),
        ("chat --tensor-parallel-size 4", "6 attention heads"),
        ("chat --tensor-parallel-size 3", "use a --tensor-parallel-size of 1 or 2 or 6"),
        ("chat --tensor-parallel-size 2 --threads 1", "cannot share --threads 1"),
        ("serve --replicas 0", "--replicas"),
        ("serve --ray-address ray://head:10001", "--ray-address"),
    ],
)
def test_a_deployment_that_cannot_be_is_refused_by_name(foredraft, tiny_llama, monkeypatch, arguments, named):
    monkeypatch.delenv("TRITON_INTERPRET")
    status, out, err = foredraft(*arguments.split(), "--model", tiny_llama)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate"], "no prompt"),
        (["generate", "a", "--prompts", "f"], "both"),
        (["generate", "a", "b"], "put quotes around"),
        (["generate", "a", "-"], "standard input is empty"),
        (["chat", "another/model"], "named twice"),
        (["generate", "a", "--limit", "1"], "--limit"),
        (["generate", "a", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "a", "--draft-tokens", "0"], "--draft-tokens"),
        (["generate", "a", "--max-num-batched-tokens", "3", "--draft-tokens", "3"], "--max-num-batched-tokens"),
        (["generate", "a", "--logit-bias", "5"], "--logit-bias"),
        (["doctor", "--verify", "rejection"], "--verify"),
        (["generate", "a", "--threads", "0"], "--threads"),
        (["generate", "a", "--nonsense"], "--nonsense"),
        (["generate", "a", "--max-model-len", "257"], "more than the 256 tokens"),
        (["generate", "x" * 300], "it has 307 tokens"),
        (["generate", "a", "--model", "/no/such\n\x1b[2Jfolder"], r"\x1b[2Jfolder does not exist"),
        (["generate", "a", "--model", REAL_CONFIGS / "Qwen3-0.6B"], "does not fit"),
        (["bench", "--plot", "a.bmp"], "--plot"),
        (["bench", "--plot", "/no/such/a.png"], "a folder that exists"),
        (["doctor", "--drafter", "ngram"], "one drafter at a time"),
        (["bench", "--concurrency", "1,,2"], "--concurrency"),
        (["bench", "--concurrency", "4", "--max-num-seqs", "2"], "--max-num-seqs"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(foredraft, pair, arguments, named):
    status, out, err = foredraft(arguments[0], *pair, *arguments[1:])
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err


def test_an_error_is_the_only_line_even_after_a_warning(foredraft, tiny_llama):
    status, out, err = foredraft("generate", "x" * 300, "--model", tiny_llama)
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    assert line.startswith("error: the prompt is too long")


def test_a_warning_is_shown_when_the_command_goes_on(foredraft, tiny_llama):
    assert "warning: no bundled drafter fits" in foredraft("generate", "a", "--model", tiny_llama, "--json").err


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "shown"), [("generate --help", "--draft-tokens"), ("--version", "foredraft 0.")])
def test_help_imports_nothing_slow(arguments, shown):
    script = f"import sys; from foredraft.cli import run; run({arguments.split()}); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert shown in out
    assert not {"torch", "numpy", "PIL", "rich", "pydantic", "psutil", "ssl"} & set(out.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "ours"),
    [
        ("serve --spec-method dflash", "--drafter"),
        ("serve --speculative-config.num_speculative_tokens=3", "--drafter"),
        ("serve --speculative-algorithm DFLASH", "--drafter"),
        ("serve --speculative-draft-model-path a/b", "--drafter"),
        ("generate hi -md draft.gguf", "--drafter"),
        ("generate hi -hf a/b", "--model"),
        ("bench --num_speculative_tokens 3", "--draft-tokens"),
        ("serve --speculative-num-draft-tokens=4", "--draft-tokens"),
        ("chat --spec-draft-n-max 3", "--draft-tokens"),
        ("serve --speculative-adaptive", "--draft-tokens"),
        ("serve --cache-type-k q8_0", "--kv-cache-dtype int8"),
        ("chat -ctv q8_0", "--kv-cache-dtype int8"),
        ("serve -tp 2", "--tensor-parallel-size"),
        ("generate hi --temp 0.7", "--temperature"),
    ],
)
def test_another_engines_flag_is_answered_with_ours(foredraft, arguments, ours):
    status, out, err = foredraft(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert f"another engine's flag; here, use {ours}" in err


def test_a_flag_that_the_command_lacks_is_not_advised(foredraft):
    assert "No such option: --temp" in foredraft("doctor", "--temp", "1").err


def test_control_characters_are_spelled_out():
    assert visible("a\x1b]0;b\x07\tc\n\x9b") == "a\\x1b]0;b\\x07\tc\n\\x9b"


@pytest.mark.slow
def test_train_makes_a_drafter_that_generate_takes(foredraft, tiny_llama, llm, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nthree\n")
    options = ["--model", tiny_llama, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "new" / "drafter"]
    outcome = foredraft("train", *options, "--minutes", 0.1, "--init", "none")
    assert outcome.status == 0
    assert f"--drafter {options[-1]}" in outcome.out
    drafted = foredraft("generate", "one", *options[:2], "--drafter", options[-1], "--max-tokens", 20, "--json")
    assert json.loads(drafted.out)["token_ids"] == llm.chat([user("one")], greedy(20)).token_ids


@pytest.mark.slow
def test_a_model_without_a_chat_template_works_raw(foredraft, tiny_llama, tmp_path):
    model = tiny.edited_copy(tiny_llama, tmp_path / "base")
    (model / "chat_template.jinja").unlink()
    (tmp_path / "p").write_text("one\ntwo\n")
    options = ["--model", model, "--prompts", tmp_path / "p"]
    for command in (
        ["train", "--out", tmp_path / "d", "--minutes", 0.05, "--init", "none"],
        ["bench", "--drafter", tmp_path / "d"],
    ):
        refused = foredraft(*command, *options)
        assert (refused.status, "no chat template" in refused.err) == (2, True)
        assert foredraft(*command, *options, "--raw").status == 0
    lines = foredraft("generate", *options, *options[2:], "--raw", "--json", "--max-tokens", 1).out.splitlines()
    assert [json.loads(line)["id"] for line in lines] == [0, 1, 2, 3]


@pytest.mark.slow
def test_bytes_that_are_not_text_and_a_full_disk(tiny_llama):
    command = [sys.executable, "-m", "foredraft", "chat", "--model", tiny_llama, "--drafter", "none"]
    with open("/dev/full", "w") as full:
        process = subprocess.run(command, input=b"caf\xe9\nhi\n", stdout=full, stderr=subprocess.PIPE)
    first, second = process.stderr.decode().splitlines()
    assert (process.returncode, "not valid Unicode" in first, "No space left" in second) == (2, True, True)


def test_sampling_flags_reach_the_sampler(foredraft, pair, llm):
    options = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "seed": 3, "max_tokens": 40}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "min_tokens": 20}
    flags = [part for name, value in options.items() for part in ("--" + name.replace("_", "-"), value)]
    outcome = foredraft("generate", "Hi", *pair, *flags, "--logit-bias", f"{tiny.END}=30", "--json")
    expected = llm.chat([user("Hi")], SamplingParams(**options, logit_bias={tiny.END: 30}))
    assert json.loads(outcome.out)["token_ids"] == expected.token_ids
    assert len(expected.token_ids) == 21


@pytest.mark.parametrize(("verify", "equal"), [("coupled", True), ("rejection", None)])
def test_bench_compares_sampled_tokens_where_they_are_promised(foredraft, pair, tmp_path, verify, equal):
    (tmp_path / "p").write_text("one\ntwo\n")
    options = ["--prompts", tmp_path / "p", "--temperature", 1, "--max-tokens", 20, "--verify", verify, "--json"]
    assert json.loads(foredraft("bench", *pair, *options).out)["results"][0]["tokens_equal"] is equal
