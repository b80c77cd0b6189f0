"""What a run tells its user, before it writes and after it has learned."""

import json
import re

import pytest

from foredraft import LLM
from foredraft.adapt.descent import evaluation
from foredraft.adapt.samples import SampleStore
from foredraft.train.folder import beside
from foredraft.train.prompt_pool import PromptPool
from tests.support.engines import greedy
from tests.support.training import counted_time, parameters_of, train

__all__ = ["counted_time"]


def test_the_disk_that_a_run_takes_is_stated_before_any_features_are_stored(
    foredraft, tiny_llama, tmp_path, monkeypatch
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(SampleStore, "add", interrupt)
    (tmp_path / "p.txt").write_text("one\ntwo\nthree\n")
    options = ["--model", tiny_llama, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "out", "--minutes", 0.02]
    outcome = foredraft("train", *options, "--init", "none", "--max-disk-bytes", 600_000_000)
    assert re.search(r"at most 600\.0 MB of disk.*out\.training.*Interrupted", " ".join(outcome.err.split()))


@pytest.mark.thorough
def test_another_models_replies_are_written_anew_and_accept_length_is_told_by_context(
    tiny_llama, tmp_path, counted_time
):
    questions = [[{"role": "user", "content": text}] for text in ("Why?", "And then? " * 15)]
    foreign = {"role": "assistant", "content": "Another model's answer."}
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"messages": [*each, foreign]}) for each in questions))
    read = PromptPool.read([tmp_path / "p.jsonl"])
    pool, out = PromptPool(read.held_out + read.learned, read.held_out + read.learned), tmp_path / "out"
    lines = train(tiny_llama, out, 160, pool=pool)

    llm, held_out = LLM(tiny_llama, drafter="none"), SampleStore(beside(out), "held-out").samples
    own = [llm.chat(messages, greedy(24)).token_ids for messages in questions]
    assert len(held_out) == 2
    for sample in held_out:
        reply = sample.tokens[sample.num_prompt_tokens :].tolist()
        assert reply in [tokens[: len(reply)] for tokens in own]

    parameters = parameters_of(tiny_llama, out, pool=pool)
    short, long = (
        evaluation.measure(parameters, [s for s in held_out if (s.num_prompt_tokens > 128) == is_long], 5).accept_length
        for is_long in (False, True)
    )
    record = json.loads((out / "config.json").read_text())["foredraft"]["training"]
    assert record["held_out_accept_length_by_context"] == pytest.approx({"<128": short, "<256": long}, abs=1e-3)
    assert short != long
    assert re.search(r"by context length: [\d.]+ below 128, [\d.]+ below 256", lines[1])
