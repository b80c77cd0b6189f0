"""A step of the drafters without weights costs the same however long the text is."""

import random
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.drafters.ngram import NgramDrafter
from foredraft.drafters.prediction import Prediction
from foredraft.drafters.protocol import DraftQuery
from tests.support.work import fuzzing, work


def text(length, seed=0):
    return random.Random(seed).choices(range(500), k=length)


def lookup_work(length):
    drafter, tokens = NgramDrafter(), text(length)

    def step(token):
        tokens.append(token)
        drafter.propose([DraftQuery(0, tokens, [], 8, None, least_chance=0.1)], None, None)

    step(0)
    return sorted(work(partial(step, token)) for token in tokens[:21])[10]  # the median, since tables grow in leaps


def prediction_work(length, reply_seed):
    prediction, reply = Prediction(text(length)), text(60, reply_seed)
    prediction.propose([1, 2], 8)
    return work(lambda: [prediction.propose(reply[:end], 8) for end in range(40, 60)])


@pytest.mark.parametrize(
    "cost",
    [lookup_work, partial(prediction_work, reply_seed=0), partial(prediction_work, reply_seed=1)],
    ids=["lookup", "a prediction that is followed", "a prediction that is not"],
)
def test_a_step_does_not_go_through_the_whole_text(cost):
    assert cost(20_000) < 2 * cost(2_000)


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=14)


@fuzzing(100)
@given(TOKENS, TOKENS)
def test_a_prediction_goes_on_from_the_longest_match_that_is_nearest(predicted, reply):
    def shared(place):
        return max(
            n for n in range(min(place, len(reply)) + 1) if predicted[place - n : place] == reply[len(reply) - n :]
        )

    best = max(range(len(predicted)), key=lambda place: (shared(place), -abs(place - len(reply))))
    if shared(best):
        assert Prediction(predicted).propose(reply, 3).tokens == predicted[best : best + 3]
