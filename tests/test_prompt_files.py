import json

import pytest

from foredraft import ForedraftError
from foredraft.prompt_files import read_prompts

FIRST = json.dumps({"id": "a", "messages": [{"role": "user", "content": "é\u2028x"}]}, ensure_ascii=False)


def read(tmp_path, content, name="prompts.jsonl", limit=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(prompt.id, prompt.raw_text) for prompt in read_prompts(tmp_path / name, limit)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts"])
def test_json_lines_as_editors_save_them(tmp_path, encoding, newline, name):
    content = newline.join(["", FIRST, "  ", '{"prompt": "two"}']).encode(encoding)
    assert read(tmp_path, content, name) == [("a", "é\u2028x"), (1, "two")]


RECORDS = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "answer"}]},
    {"id": "s", "system": "be", "conversations": [{"from": f, "value": f} for f in ("human", "gpt", "human", "gpt")]},
    {"instruction": "do", "input": "this", "output": "answer"},
    {"instruction": "é", "input": "", "output": "answer"},
    "bare",
]
CONVERSATIONS = [
    [("user", "a")],
    [("system", "be"), ("user", "human"), ("assistant", "gpt"), ("user", "human")],
    [("user", "do\n\nthis")],
    [("user", "é")],
    [("user", "bare")],
]


@pytest.mark.parametrize("chunk_bytes", [5, 64, 1 << 20])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2, ensure_ascii=False),
        "\n\n".join(map(json.dumps, RECORDS)),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
    ids=["list", "indented list", "lines", "indented records"],
)
def test_data_sets_give_their_prompts_without_the_answers(tmp_path, monkeypatch, text, encoding, chunk_bytes):
    monkeypatch.setattr("foredraft.text_files._CHUNK_BYTES", chunk_bytes)
    (tmp_path / "set.JSON").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    prompts = read_prompts(tmp_path / "set.JSON")
    assert [[(m["role"], m["content"]) for m in prompt.messages] for prompt in prompts] == CONVERSATIONS
    assert [prompt.id for prompt in prompts] == [0, "s", 2, 3, 4]


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    assert read(tmp_path, "{x} is a set\r\n\n  42\nthird\n", "p.txt", limit=2) == [(0, "{x} is a set"), (1, "  42")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIRST + "\n\n" + FIRST[:-3], "line 3: this is not valid JSON"),
        ('{"text": "a"}', 'line 1: .*"messages" or "prompt"'),
        (f"[\n{FIRST},\n\n7]", "line 4: a record must be an object"),
        (f"[\n{FIRST}\n{FIRST}]", "line 3: .*a comma"),
        (f"[{FIRST},\n{FIRST}", "line 2: .*not closed"),
        ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: this is not valid JSON"),
        ('\n{"conversations": [{"from": "human"}]}', "line 2: turn 1 of"),
        ('{"instruction": "a", "input": 3}', '"input" must be a string'),
        (f"[{FIRST},\n]", "line 2: .*a comma stands"),
        ("[]", "holds no prompts"),
        ('{"messages": []}', "line 1: messages must be"),
        ('{"messages": [{"role": "user", "content": 1}]}', "content.* must be a string"),
        ('{"messages": [{"role": "user", "content": [1]}]}', "part 1 of message 1 must be"),
        ('{"prompt": "What is this?", "image": "a.png"}', 'this line has "image"'),
        ('{"id": [1], "prompt": "a"}', '"id" must be'),
        ("[" * 100_000, "too large or deep"),
        ("\n \n", "holds no prompts"),
        (b"ok\ncaf\xe9", "line 2: this is not UTF-8"),
        ("abc".encode("utf-16-le"), "zero bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_its_line(tmp_path, content, message):
    with pytest.raises(ForedraftError, match=message):
        read(tmp_path, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(ForedraftError, match="cannot be read: No such file"):
        read_prompts(tmp_path / "none.txt")
