import pytest

COUNTERS = ["num_drafts", "num_accepted_tokens", "num_accepted_tokens_per_pos"]


@pytest.mark.parametrize("ending", ["stop", "stop_token_ids"])
def test_a_step_that_ends_inside_its_draft_counts_only_the_tokens_that_it_gave(reciter, ending):
    """The whole draft is right, and its third token ends the reply."""
    ends = {
        "stop": ["</think>"],
        "stop_token_ids": reciter.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"],
    }
    before = [reciter.metric(f"spec_decode_{name}_total") for name in COUNTERS]
    reply = reciter.complete("<1>", extra_body={ending: ends[ending]})
    drafts, accepted, by_position = (
        reciter.metric(f"spec_decode_{name}_total") - old for name, old in zip(COUNTERS, before, strict=True)
    )
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("<think>Hm, a tool.", 4)
    assert (drafts, 1 + accepted / drafts, by_position) == (1, 3, accepted)
