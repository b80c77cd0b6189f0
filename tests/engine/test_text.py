from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.engine.text import ReplyText


def decode_bytes(tokens):
    return b"".join(tokens).decode(errors="replace")


@settings(max_examples=400)
@given(st.text("ab é😀", max_size=20), st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3), st.data())
def test_text_ends_at_the_first_stop_and_nothing_shown_is_taken_back(whole, stops, data):
    reply, remaining, fed, shown = ReplyText(decode_bytes, [b"prompt"], stops), whole.encode(), b"", ""
    while remaining and not reply.stopped:
        assert not any(stop in fed.decode(errors="ignore") for stop in stops)
        size = data.draw(st.integers(1, 4))
        reply.add(remaining[:size])
        fed, remaining = fed + remaining[:size], remaining[size:]
        assert reply.text.startswith(shown)
        shown = reply.text[: reply.settled_length]
    reply.flush()
    seen = fed.decode(errors="ignore")
    found = [seen.index(stop) for stop in stops if stop in seen]
    assert (reply.text, reply.stopped) == ((seen[: min(found)], True) if found else (whole, False))


def test_a_reply_that_ends_inside_a_character_keeps_a_mark_of_it():
    reply = ReplyText(decode_bytes, [b"x"], [])
    reply.add("aé".encode()[:2])
    assert reply.text == "a"
    reply.flush()
    assert reply.text == "a\ufffd"


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    reply = ReplyText(lambda tokens: "".join(tokens).removeprefix(" "), [" Once"], [])
    for token in (" upon", "", " a"):
        reply.add(token)
    assert reply.text == " upon a"
