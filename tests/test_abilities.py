"""Schemas, tools, reasoning, logprobs and predictions in Python, and replies that are taken as they finish."""

import itertools
import json
import re
from typing import Literal

import pydantic
import pytest
import torch

from foredraft import LLM, Failure, ForedraftError, Query, SamplingParams
from tests.support import scripted, tiny
from tests.support.engines import greedy

HELLO = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    urgent: bool


class Case(pydantic.BaseModel):
    verdict: Verdict


VERDICT = Verdict.model_json_schema() | {"additionalProperties": False}


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, drafter="ngram", max_num_seqs=3) as llm:
        yield llm
        assert llm._engine.scheduler.idle


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with LLM(scripted.save(tmp_path_factory.mktemp("scripted")), drafter="none", max_model_len=1024) as llm:
        yield llm


@pytest.mark.parametrize(
    "schema",
    [
        VERDICT,
        json.dumps(VERDICT),
        {"type": "json_schema", "json_schema": {"name": "v", "schema": VERDICT}},
    ],
)
def test_a_schema_holds_the_reply_in_any_of_its_forms(llm, schema):
    by_class = llm.chat(HELLO, greedy(200), schema=Verdict)
    assert isinstance(by_class.parsed, Verdict)
    assert Verdict(**llm.chat(HELLO, greedy(200), schema=schema).parsed) == by_class.parsed


def test_a_class_allows_only_its_own_keys_at_any_depth(llm):
    eager_to_go_on = greedy(400, logit_bias={tiny.tokenizer().encode(",")[0]: 100})
    reply = llm.chat(HELLO, eager_to_go_on, schema=Case)
    assert json.loads(reply.content) == reply.parsed.model_dump()


def test_a_reply_that_was_cut_off_raises_only_when_it_is_parsed(llm):
    whole, cut = llm.chat([HELLO, HELLO], [greedy(200), greedy(3)], schema=Verdict)
    assert whole.parsed.mood in ("good", "bad")
    with pytest.raises(ForedraftError, match="cut off"):
        _ = cut.parsed


def test_a_regex_choices_and_a_grammar_hold_every_kind_of_call(llm):
    assert re.fullmatch(r"\d{3}-[ab]", llm.generate("x", regex=r"\d{3}-[ab]")[0].content)
    assert "".join(delta.content for delta in llm.stream(HELLO, choices=["yes", "no"])) in ("yes", "no")
    assert llm.chat(HELLO, grammar='root ::= "<" [0-1] ">"').content in ("<0>", "<1>")


def test_reasoning_and_calls_are_parsed_and_the_message_goes_back_into_the_conversation(reciter):
    question = said(scripted.QUESTION)
    reply = reciter.chat(question, tools=TOOLS)
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.content, call["function"]["name"]) == ("Hm, a tool.", "", "weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert reply.text.startswith("<think>Hm, a tool.</think><tool_call>")
    result = {"role": "tool", "tool_call_id": call["id"], "content": "17"}
    assert reciter.chat([*question, reply.message, result], tools=TOOLS).content == scripted.ANSWER
    assert "".join(delta.reasoning for delta in reciter.stream(question, tools=TOOLS)) == reply.reasoning
    assert reciter.chat(question, tools=TOOLS, tool_choice="none").tool_calls == []
    assert reciter.chat(question, greedy(9), tools=TOOLS, thinking_token_budget=1).reasoning == "Hm,"


def test_a_named_tool_is_called_by_a_model_that_would_not(reciter):
    tools = [{"name": "ping"}, {"name": "pong"}]
    reply = reciter.chat(HELLO, greedy(600), tools=tools, tool_choice="pong")
    assert [call["function"] for call in reply.tool_calls] == [{"name": "pong", "arguments": "{}"}], reply.text


@torch.no_grad()
def test_logprobs_are_those_of_transformers(llm):
    prompt = tiny.random_tokens(9, seed=0)
    (reply,) = llm.generate([prompt], greedy(6, ignore_eos=True), logprobs=2)
    logits = tiny.target()(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1).topk(2).values
    best = torch.tensor([[each["logprob"] for each in entry["top_logprobs"]] for entry in reply.logprobs])
    torch.testing.assert_close(best, expected, atol=1e-3, rtol=1e-3)
    deltas = llm.stream(prompt, greedy(6, ignore_eos=True), logprobs=2)
    assert [entry for delta in deltas for entry in delta.logprobs] == reply.logprobs


def test_a_prediction_saves_steps_and_changes_no_token(tiny_llama):
    llm = LLM(tiny_llama, drafter="none")
    options = {"regex": "[a-z]{40}"}
    plain = llm.chat(HELLO, **options)
    predicted = llm.chat(HELLO, prediction=plain.content, **options)
    assert predicted.token_ids == plain.token_ids
    assert predicted.steps < plain.steps / 2


def test_a_plain_request_builds_no_lexicon(tiny_llama, monkeypatch):
    monkeypatch.setattr("foredraft.tasks.preparation.Lexicon", lambda *_: pytest.fail("it takes a second"))
    assert len(LLM(tiny_llama, drafter="none").chat(HELLO, greedy(2, ignore_eos=True)).token_ids) == 2


def test_a_list_of_conversations_gives_what_each_gives_alone(llm):
    conversations = [said("x" * size) for size in range(1, 8)]
    params = [greedy(9 - size, ignore_eos=True) for size in range(7)]
    replies = llm.chat(conversations, params)
    assert [reply.id for reply in replies] == list(range(7))
    assert [reply.token_ids for reply in replies] == [
        llm.chat(*pair).token_ids for pair in zip(conversations, params, strict=True)
    ]


def test_an_endless_iterator_is_read_only_as_seats_come_free(llm):
    numbers = itertools.count()
    lengths = (40 if number == 0 else 2 for number in numbers)
    results = llm.as_completed(Query(HELLO, greedy(length, ignore_eos=True, speculate=False)) for length in lengths)
    assert [next(results).id for _ in range(4)] == [1, 2, 3, 4]
    assert next(numbers) == 5
    results.close()
    assert llm._engine.scheduler.idle


def test_a_querys_own_options_go_before_the_calls(llm):
    queries = [Query(HELLO, id="own", choices=["maybe"]), "raw", HELLO]
    replies = {reply.id: reply.content for reply in llm.as_completed(queries, regex="yes")}
    assert replies == {"own": "maybe", 1: "yes", 2: "yes"}


def test_a_bad_query_fails_alone_if_asked_to(llm):
    queries = [HELLO, [{"role": "user"}], None, Query(HELLO, regex="("), Query(HELLO, shema={}), HELLO]
    results = {result.id: result for result in llm.as_completed(queries, greedy(3), return_errors=True)}
    assert [isinstance(results[index], Failure) for index in range(6)] == [False, True, True, True, True, False]
    assert "queries[1]" in str(results[1].error)


@pytest.mark.parametrize("error", [ForedraftError, ZeroDivisionError])
def test_the_replies_before_an_error_are_delivered(llm, error):
    queries = (HELLO if number != 2 else "" if error is ForedraftError else 1 / 0 for number in range(9))
    results = llm.as_completed(queries, greedy(5, ignore_eos=True))
    assert {next(results).id, next(results).id} == {0, 1}
    with pytest.raises(error):
        next(results)


def test_an_interrupt_loses_no_finished_reply(llm, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    results = llm.as_completed(Query(HELLO, greedy(length, ignore_eos=True)) for length in (1, 1, 50))
    first = next(results)
    monkeypatch.setattr(llm._engine, "step", interrupt)
    assert (first.id, next(results).id) == (0, 1)
    with pytest.raises(KeyboardInterrupt):
        next(results)
    assert llm._engine.scheduler.idle


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"name": "Ann", "age": 3}}, "not an example"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "schema: .*uniqueItems"),
        ({"schema": dict}, "JSON schema or a pydantic class"),
        ({"schema": "[1]"}, "JSON object"),
        ({"schema": CITY, "regex": "a"}, "schema cannot be combined with regex"),
        ({"regex": "("}, "regex: "),
        ({"choices": "yes"}, "list of one or more strings"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "tools: .*input_schema"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tool_choice": "required"}, "tool_choice: .*not among the tools"),
        ({"logprobs": -1}, "logprobs"),
        ({"temperature": 0}, "goes in SamplingParams"),
        ({"prediction": "a", "params": SamplingParams(speculate=False)}, "speculate"),
        ({"regex": "a", "params": SamplingParams(ignore_eos=True)}, "ignore_eos: "),
    ],
)
def test_a_bad_option_is_named(llm, options, message):
    with pytest.raises(ForedraftError, match=message):
        llm.chat(HELLO, **options)


def test_tools_are_refused_for_a_raw_prompt(llm):
    with pytest.raises(ForedraftError, match="apply to messages"):
        llm.generate("a", tools=TOOLS)


def test_what_is_learned_is_kept_only_on_request(tiny_llama, tmp_path, monkeypatch):
    def steps(**options):
        with LLM(tiny_llama, drafter="table", draft_tokens=3, **options) as llm:
            return llm.chat(HELLO, greedy(24, ignore_eos=True)).steps

    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path))
    unlearned = steps()
    assert steps(keep_learned=True) == unlearned
    assert steps(keep_learned=True) < unlearned
    assert steps() == unlearned
    with pytest.raises(ForedraftError, match="--drafter table"):
        LLM(tiny_llama, drafter="ngram", keep_learned=True)
