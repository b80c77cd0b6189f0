import json
import shutil

import pytest

from foredraft.checkpoints import packed_cache
from foredraft.core.cache_entries import Kind, listed_entries

OPENING = "Answer briefly, and in plain words. " * 3  # a byte is a token


@pytest.fixture
def model(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_cache, "LEAST_BYTES", 0)
    return opening_with(shutil.copytree(tiny_llama, tmp_path / "model"), OPENING)


def opening_with(folder, text):
    (folder / "chat_template.jinja").write_text(text + "{% for each in messages %}{{ each.content }}{% endfor %}")
    return folder


@pytest.fixture
def answer(foredraft, model):
    def run(*options, prompt="Hi"):
        outcome = foredraft("generate", prompt, "--model", model, "--max-tokens", 12, "--json", *options)
        reply = json.loads(outcome.out)
        return reply["token_ids"], reply["cached_tokens"]

    return run


def files():
    return [entry.path / "pages" for entry in listed_entries() if entry.kind is Kind.OPENING]


def test_a_later_start_does_not_read_the_opening_and_gives_the_same_tokens(answer):
    expected, _ = answer("--prefix-cache-bytes", 0)
    assert answer(prompt="A long question, which fills pages of its own. " * 2)[1] == 0
    assert answer() == answer("--drafter", "none") == (expected, 96)
    assert answer("--weights", "int8")[1] == 0


def test_an_8_bit_cache_has_an_opening_of_its_own(answer):
    answer()
    expected, cached_tokens = answer("--kv-cache-dtype", "int8")
    assert (cached_tokens, len(files())) == (0, 2)
    assert answer("--kv-cache-dtype", "int8") == (expected, 96)


def test_chat_keeps_the_opening_and_takes_it_up(foredraft, model, monkeypatch):
    replies = []
    monkeypatch.setattr("foredraft.cli.terminal.note_speed", replies.append)
    for _ in range(2):
        assert foredraft("chat", model, "--max-tokens", 12, stdin="Hi\n").status == 0
    assert [reply.cached_tokens for reply in replies] == [0, 96]
    assert replies[0].token_ids == replies[1].token_ids


def test_another_opening_or_a_damaged_one_is_read_again(answer, foredraft, model):
    assert foredraft("pull", model).status == 0
    expected, cached_tokens = answer()
    assert cached_tokens == 96
    (path,) = files()
    path.write_bytes(bytes(100) + path.read_bytes()[100:])
    assert answer() == (expected, 0)
    opening_with(model, OPENING.upper())
    assert (answer()[1], files()) == (0, [path])


def test_nothing_is_kept_of_a_users_variables_or_beside_a_drafters_pages(answer, tiny_drafter):
    answer("--chat-template-kwargs", '{"name": "Ann"}')
    answer("--drafter", tiny_drafter)
    assert not files()
