"""What decides the replies that a run learns from."""

import json
import re

import pytest

from foredraft import ForedraftError
from foredraft.adapt.samples import SampleStore
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.prompts import Prompt
from foredraft.train.folder import beside
from foredraft.train.prompt_pool import PromptPool
from foredraft.train.replies import ReplyWriter
from tests.support import tiny
from tests.support.engines import loaded_target
from tests.support.training import PROMPTS, RECIPE, counted_time, new_run, train

__all__ = ["counted_time"]

SHOWING = (
    "{{ enable_thinking }} {{ mood }} {% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% if messages[-1].tool_calls %}<tool_call>{% endif %}" + tiny.TEMPLATE
)
TEMPLATING = {"reasoning": "off", "chat_template_kwargs": {"mood": "calm"}}


@pytest.fixture(scope="module")
def showing(tiny_llama, tmp_path_factory):
    """Its template shows its variables and tools."""
    folder = tiny.edited_copy(tiny_llama, tmp_path_factory.mktemp("showing"))
    (folder / "chat_template.jinja").write_text(SHOWING)
    return folder


def written(model, folder, pool, seconds=60, raw=False, **options):
    folder.mkdir(exist_ok=True)
    loaded = load(EngineConfig(model, "none", **options)) if options else loaded_target(model)
    writer = ReplyWriter(loaded, [1], pool, RECIPE, raw=raw)
    writer.open(folder, 1e9)
    writer.write(seconds, 1e9, lambda: None)
    return writer


def prompt_texts(samples):
    decode = tiny.tokenizer().decode
    return [decode(sample.tokens[: sample.num_prompt_tokens]) for sample in samples]


def reply_tokens(samples):
    return [sample.tokens[sample.num_prompt_tokens :].tolist() for sample in samples]


def pool_of(folder, *records):
    (folder / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    pool = PromptPool.read([folder / "p.jsonl"])
    return PromptPool(pool.held_out + pool.learned, [])


@pytest.mark.slow
def test_a_run_resumes_with_its_templates_flags_and_refuses_others(showing, tmp_path, counted_time):
    train(showing, tmp_path, 12, engine_options=TEMPLATING)
    num_first = len(SampleStore(beside(tmp_path), "replies").samples)
    train(showing, tmp_path, 30)
    texts = prompt_texts(SampleStore(beside(tmp_path), "replies").samples)
    assert (len(texts) > num_first, {text.partition("<s>")[0] for text in texts}) == (True, {"False calm "})
    assert "--reasoning off --chat-template-kwargs JSON" in (tmp_path / "README.md").read_text()
    new_run(showing, tmp_path, engine_options=TEMPLATING)
    with pytest.raises(ForedraftError, match="a run with --reasoning off"):
        new_run(showing, tmp_path, engine_options={"reasoning": "on"})
    with pytest.raises(ForedraftError, match=re.escape('a run with --chat-template-kwargs {"mood": "calm"}')):
        new_run(showing, tmp_path, engine_options={"chat_template_kwargs": {"mood": "wild"}})


def test_the_command_takes_the_model_first_and_advises_serving_as_it_trained(
    foredraft, showing, tmp_path, counted_time
):
    (tmp_path / "p.txt").write_text("one\n")
    command = ["train", showing, "--init", "none", "--prompts", tmp_path / "p.txt", "--minutes", 0.2, "--out"]
    flags = ["--reasoning", "off", "--chat-template-kwargs", '{"mood": "calm"}']
    outcome = foredraft(*command, tmp_path / "out", *flags, "--run-folder", tmp_path / "run")
    assert outcome.out.endswith(f"""{tmp_path}/out --reasoning off --chat-template-kwargs '{{"mood": "calm"}}'\n""")
    assert json.loads((tmp_path / "run" / "run.json").read_text()).items() >= TEMPLATING.items()
    refused = foredraft(*command, tmp_path / "raw", *flags, "--raw")
    assert (refused.status, "need the chat template" in refused.err) == (2, True)


def test_a_run_that_began_with_no_template_flag_takes_none_later(showing, tmp_path, counted_time):
    def stop(share, activity):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(showing, tmp_path, 12, stop)
    with pytest.raises(ForedraftError, match="a run without --reasoning"):
        new_run(showing, tmp_path, engine_options={"reasoning": "off"})


def test_the_models_sampling_defaults_change_no_reply(tiny_llama, tmp_path, counted_time):
    asking = tiny.edited_copy(tiny_llama, tmp_path / "asking")
    wishes = {"do_sample": True, "temperature": 2, "top_k": 2, "top_p": 0.5, "min_p": 0.5, "repetition_penalty": 3}
    (asking / "generation_config.json").write_text(json.dumps(wishes | {"eos_token_id": tiny.END}))
    plain, other = (
        reply_tokens(written(model, tmp_path / name, PromptPool(PROMPTS[:2], []), 30).learned.samples)
        for name, model in {"a": tiny_llama, "b": asking}.items()
    )
    assert (other, len(plain) > 4) == (plain, True)


def test_a_records_tools_and_variables_reach_the_template_and_tell_it_from_a_repeat(showing, tmp_path, counted_time):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    records = [{}, {"tools": tools}, {"chat_template_kwargs": {"mood": "calm"}}]
    pool = pool_of(tmp_path, *({"prompt": "Hi"} | record for record in records))
    texts = prompt_texts(written(showing, tmp_path, pool, 12).learned.samples)
    assert {text.partition("<s>")[0].removeprefix("False").strip() for text in texts} == {"", "add", "calm"}


def switches_of(samples):
    return [text.partition(" ")[0] for text in prompt_texts(samples)]


def test_options_and_variables_that_are_not_about_thinking_leave_it_open(showing, tmp_path, counted_time):
    pool = pool_of(tmp_path, {"prompt": "Hi", "temperature": 0, "chat_template_kwargs": {"mood": "calm"}})
    writer = written(showing, tmp_path, pool, 12)
    assert {text.partition("<s>")[0] for text in prompt_texts(writer.learned.samples)} == {" calm ", "False calm "}
    raced = [tiny.tokenizer().decode(each.tokens) for each in writer.questions.encoded(2 * pool.learned)]
    assert [text.startswith("False") for text in raced] == [False, True]


def test_a_template_that_refuses_the_switch_loses_no_prompt(showing, tmp_path, counted_time, caplog):
    model = tiny.edited_copy(showing, tmp_path / "model")
    refusal = "{% if enable_thinking is false %}{{ raise_exception('It always thinks') }}{% endif %}"
    (model / "chat_template.jinja").write_text(refusal + SHOWING)
    switches = switches_of(written(model, tmp_path / "run", PromptPool(PROMPTS[:1], []), 12).learned.samples)
    assert (set(switches), len(switches) > 1, "left out" in caplog.text) == ({""}, True, False)


@pytest.mark.parametrize("num_prompts", [1, 2])
def test_every_other_reply_is_without_a_thought(showing, tmp_path, counted_time, num_prompts):
    writer = written(showing, tmp_path, PromptPool(PROMPTS[:num_prompts], PROMPTS[2:4]), 60)
    learned = switches_of(writer.learned.samples)
    assert (set(learned), abs(learned.count("False") - learned.count("")) <= 2) == ({"", "False"}, True)
    assert sorted(switches_of(writer.held_out.samples)) == ["", "False"]


@pytest.mark.parametrize(
    ("flags", "record", "switch"),
    [
        ({"reasoning": "on"}, {}, "True"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {}, "True"),
        ({}, {"enable_thinking": True}, "True"),
        ({}, {"reasoning_effort": "high"}, "True"),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, {}, ""),
    ],
)
def test_thinking_stays_as_a_flag_or_a_record_has_it(showing, tmp_path, counted_time, flags, record, switch):
    pool = pool_of(tmp_path, {"prompt": "Hi"} | record)
    switches = switches_of(written(showing, tmp_path, pool, 12, **flags).learned.samples)
    assert (set(switches), len(switches) > 1) == ({switch}, True)


def test_a_raw_prompt_is_asked_as_it_is_in_every_turn_of_a_model_that_thinks(showing, tmp_path, counted_time):
    texts = prompt_texts(written(showing, tmp_path, pool_of(tmp_path, {"prompt": "Hi"}), 12, raw=True).learned.samples)
    assert ({text.removeprefix("<s>") for text in texts}, len(texts) > 1) == ({"Hi"}, True)


def test_a_records_options_shape_its_replies(tiny_llama, tmp_path, counted_time):
    def replies(name, **options):
        pool = pool_of(tmp_path, {"prompt": "Hi", **options})
        return reply_tokens(written(tiny_llama, tmp_path / name, pool, 26).learned.samples)

    assert max(map(len, replies("short", max_tokens=3))) == 3
    assert max(map(len, replies("long", max_tokens=99, min_tokens=50))) == RECIPE.max_reply_tokens
    assert len({tuple(tokens[:4]) for tokens in replies("greedy", temperature=0) if len(tokens) > 4}) == 1
    assert replies("predicted", prediction={"type": "content", "content": "abc"}) == replies("plain")
    assert all(77 not in tokens[:-1] for tokens in replies("stopped", stop_token_ids=[77], logit_bias={"77": 4}))
    chosen = replies("guided", structured_outputs={"choice": ["yes", "no"]}, n=2)
    texts = {tiny.tokenizer().decode(tokens, skip_special_tokens=True) for tokens in chosen}
    assert texts & {"yes", "no"}
    assert texts <= {"yes", "ye", "no"}  # the last may be unfinished


def test_a_held_out_reply_is_greedy_whatever_its_record_asks(tiny_llama, tmp_path, counted_time):
    hot = Prompt(0, PROMPTS[0].messages, options={"temperature": 2})
    plain, asked = (
        reply_tokens(written(tiny_llama, tmp_path / name, PromptPool(PROMPTS[1:2], [prompt]), 30).held_out.samples)
        for name, prompt in {"a": PROMPTS[0], "b": hot}.items()
    )
    assert (asked, len(plain)) == (plain, 1)


def test_a_record_with_a_bad_option_is_named_and_left_out(tiny_llama, tmp_path, caplog, counted_time):
    pool = pool_of(tmp_path, {"prompt": "Hi"}, {"prompt": "Ho", "temperature": -1})
    assert not any("Ho" in text for text in prompt_texts(written(tiny_llama, tmp_path, pool, 9).learned.samples))
    assert re.search(r"left out: .*p\.jsonl, line 2: temperature", caplog.text)
