import queue

import pytest

from foredraft.sampling.readback import read_back
from foredraft.server.errors import ApiError
from foredraft.server.loop import EngineLoop
from foredraft.server.messages import Generate
from tests.support.engines import greedy, loaded_target


@pytest.fixture
def loop(tiny_llama):
    """It has one request, whose first step ends it."""
    inbox = queue.SimpleQueue()
    loop = EngineLoop(loaded_target(tiny_llama), 1, inbox, lambda message: None)
    loop._handle(7, Generate(prompts=["a"], params=greedy(1)))
    loop._handle(*inbox.get())
    return loop


def test_a_reply_that_ends_in_a_step_that_then_fails_is_told(loop, monkeypatch):
    monkeypatch.setattr(loop._engine.cache, "commit", lambda spans, paths: 1 / 0)
    loop._step()
    id, event = loop._events[-1]
    assert (id, type(event), event.status) == (7, ApiError, 500)


def test_an_unconstrained_request_is_drawn_on_the_device(loop, monkeypatch):
    def on_a_device(logits, walks, race, coupled):
        rows, peak = read_back(logits, walks, lambda scores, keys: pytest.fail("it is greedy"), coupled=coupled)
        num_rows.append(len(rows))
        return rows, peak

    num_rows = []
    monkeypatch.setattr("foredraft.engine.core.read_back", on_a_device)
    loop._step()
    assert num_rows == [0]
