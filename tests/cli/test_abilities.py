import json

import pytest

from tests.support import scripted

SCHEMA = {"type": "object", "properties": {"größe": {"enum": ["groß", "klein"]}}, "required": ["größe"]}
SCHEMA |= {"additionalProperties": False}
TEXT = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
WRAPPED = {"type": "json_schema", "json_schema": {"name": "size", "strict": True, "schema": SCHEMA}}


@pytest.fixture
def generate(foredraft, tiny_llama):
    return lambda *arguments: foredraft("generate", "--model", tiny_llama, "--drafter", "none", *arguments)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return ["--model", scripted.save(tmp_path_factory.mktemp("scripted")), "--drafter", "none", "--max-model-len", 999]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(WRAPPED).encode(),
        json.dumps({"response_format": WRAPPED}).encode(),
    ],
    ids=["bom", "utf-16", "wrapped", "request"],
)
def test_a_schema_as_people_save_it_gives_the_reply_of_the_inline_one(generate, tmp_path, content):
    (tmp_path / "schema.json").write_bytes(content)
    inline, saved = generate("Hi", "--schema", TEXT), generate("Hi", "--json-schema", tmp_path / "schema.json")
    assert json.loads(inline.out) in ({"größe": "groß"}, {"größe": "klein"})
    assert (saved.status, saved.out) == (0, inline.out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--schema", "missing.json"], "missing.json cannot be read"),
        (["--schema", "{type: object}"], "line 1, column 2: this is not JSON"),
        (["--schema", '{"type": "string", "type": "number"}'], '"type" is given twice'),
        (["--schema", '{"name": "Ann"}'], "not an example"),
        (["--schema", TEXT, "--max-tokens", 3], "cut off at the length limit; raise"),
        (["--schema", TEXT, "--choice", "a"], "cannot be combined"),
        (["--logprobs", 1], "add --json"),
        (["--system", "Be brief.", "--raw"], "leave --raw out"),
        (["--json-schema-file", "x"], "use --schema"),
        (["--keep-learned"], "--drafter table"),
    ],
)
def test_a_mistake_is_named(generate, arguments, message):
    outcome = generate("Hi", *arguments)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_a_records_own_fields_go_before_the_flags(generate, tmp_path):
    records = [{"prompt": "a"}, {"prompt": "b", "n": 1}, {"prompt": "c", "guided_regex": "own"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    outcome = generate("--prompts", tmp_path / "p.jsonl", "--choice", "flag", "--logprobs", 2, "--json")
    lines = list(map(json.loads, outcome.out.splitlines()))
    assert [line["content"] for line in lines] == ["flag", "flag", "own"]
    assert {len(entry["top_logprobs"]) for line in lines for entry in line["logprobs"]} == {2}


def test_system_is_a_first_message_where_a_record_has_none(generate, tmp_path):
    records = [{"prompt": "a"}, {"system": "Be brief.", "prompt": "a"}, {"system": "No.", "prompt": "a"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    outcome = generate("--prompts", tmp_path / "p.jsonl", "--system", "Be brief.", "--max-tokens", 5, "--json")
    flagged, same, own = map(json.loads, outcome.out.splitlines())
    assert (flagged["token_ids"], flagged["prompt_tokens"]) == (same["token_ids"], same["prompt_tokens"])
    assert own["prompt_tokens"] < same["prompt_tokens"]


def test_a_call_is_a_line_of_json_without_the_reasoning(foredraft, reciter):
    tools = json.dumps([{"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}])
    call = json.loads(foredraft("generate", scripted.QUESTION, *reciter, "--tools", tools).out)
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    line = json.loads(foredraft("generate", scripted.QUESTION, *reciter, "--tools", tools, "--json").out)
    assert (line["reasoning"], line["tool_calls"][0]["function"]) == ("Hm, a tool.", call["function"])


def test_a_prediction_is_drafted_from(generate, tmp_path):
    plain = json.loads(generate("Hi", "--regex", "[a-z]{40}", "--json").out)
    (tmp_path / "p.txt").write_text(plain["content"])
    predicted = json.loads(generate("Hi", "--regex", "[a-z]{40}", "--json", "--prediction", tmp_path / "p.txt").out)
    assert (predicted["content"], predicted["steps"] < plain["steps"] / 2) == (plain["content"], True)
