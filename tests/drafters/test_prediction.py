import pytest

from foredraft.drafters.prediction import MAX_DRAFT_TOKENS, Prediction

FILE = [
    token for line in range(60) for token in (1, 2, 100 + line, 3, 4, 5, 200 + line % 7, 6)
]  # lines that look alike


def steps(predicted, reply):
    prediction, length, count = Prediction(predicted), 1, 0
    while length < len(reply):
        draft = prediction.propose(reply[:length], MAX_DRAFT_TOKENS).tokens
        wrong = [a != b for a, b in zip(draft, reply[length:], strict=False)]
        length, count = length + 1 + [*wrong, True].index(True), count + 1
    return count


@pytest.mark.parametrize(
    ("reply", "most_extra_steps"),
    [
        (FILE, 0),
        ([*FILE[:202], 999, *FILE[203:]], 2),
        (FILE[:200] + FILE[280:], 0),
        ([*FILE[:200], *range(900, 940), *FILE[200:]], 42),
        ([*range(900, 910), *FILE], 12),
        (FILE[240:] + FILE[:240], 3),
        ([999 if token == 200 else token for token in FILE], 18),
    ],
    ids=["same", "replaced", "deleted", "inserted", "introduced", "moved", "renamed"],
)
def test_an_edit_costs_little_more_than_its_new_tokens(reply, most_extra_steps):
    assert steps(FILE, reply) <= len(FILE) / (MAX_DRAFT_TOKENS + 1) + most_extra_steps


def test_an_unrelated_reply_gets_no_draft():
    assert not Prediction(FILE).propose([900, 901, 150], MAX_DRAFT_TOKENS).tokens
