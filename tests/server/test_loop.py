"""The engine's loop, on the test's own thread, with the test in the front's place."""

import queue
import threading
from collections import defaultdict

import pytest

from foredraft.sampling.readback import read_back
from foredraft.server.errors import ApiError
from foredraft.server.process.lanes import Kind, Lane
from foredraft.server.process.loop import EngineLoop
from foredraft.tasks.errors import FieldError
from foredraft.tasks.outputs import Output
from foredraft.tasks.task import Chat, Detokenize, Generate, OutputFormat, Tokenize
from tests.support import tiny
from tests.support.engines import charge_for_rows, greedy, loaded_target
from tests.support.work import work

LONG = greedy(200, ignore_eos=True)
SHORT = Generate(prompts=["a"], params=greedy(2, ignore_eos=True))
IMAGE = Chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])
SLOW = {
    Kind.GRAMMAR: Generate(prompts=["b"], params=LONG, output_format=OutputFormat("guided_regex", "regex", "a{99}")),
    Kind.LARGE: Generate(prompts=["b" * 50_000], params=LONG),
    Kind.IMAGES: Generate(prompts=IMAGE, params=LONG),
}


class Front:
    def __init__(self, folder):
        self.inbox, self.events = queue.SimpleQueue(), defaultdict(list)
        self.loop = EngineLoop(loaded_target(folder), 1, self.inbox, self._receive)
        self.engine = self.loop._engine
        charge_for_rows(self.engine)

    def outputs(self, id):
        return [event for event in self.events[id] if isinstance(event, Output)]

    def num_finished(self, id):
        return sum(bool(output.finish_reason) for output in self.outputs(id))

    def run_until(self, condition):
        """It is looked at whenever the loop reports."""
        self._condition = condition
        with pytest.raises(StopIteration):
            self.loop.run()

    def serve(self, id, task):
        self.inbox.put((id, task))
        self.run_until(lambda: self.num_finished(id) == task.num_choices)
        return self.outputs(id)

    def _receive(self, message):
        if isinstance(message, tuple):
            for id, event in message[0]:
                self.events[id].append(event)
            message[0].clear()
            if self._condition():
                raise StopIteration


@pytest.fixture
def front(tiny_llama, monkeypatch):
    monkeypatch.setattr(
        "foredraft.server.process.loop._PATIENCE_SECONDS", 60
    )  # so that no order depends on the threads' luck
    return Front(tiny_llama)


def test_a_reply_that_ends_in_a_step_that_then_fails_is_told(front, monkeypatch):
    monkeypatch.setattr(front.engine.cache, "commit", lambda spans, paths: 1 / 0)
    front.inbox.put((7, Generate(prompts=[[5]], params=greedy(1))))
    front.run_until(lambda: len(front.events[7]) == 2)
    assert (type(front.events[7][-1]), front.events[7][-1].status) == (ApiError, 500)


def test_an_unconstrained_request_is_drawn_on_the_device(front, monkeypatch):
    def on_a_device(logits, walks, race, coupled):
        rows, peak = read_back(logits, walks, lambda scores, keys: pytest.fail("it is greedy"), coupled=coupled)
        num_rows.append(len(rows))
        return rows, peak

    num_rows = []
    monkeypatch.setattr("foredraft.engine.core.read_back", on_a_device)
    front.serve(7, Generate(prompts=["a"], params=greedy(1)))
    assert num_rows == [0]


@pytest.mark.parametrize(("num_prompts", "n"), [(1, 32), (256, 1)])
def test_a_request_that_could_take_every_seat_holds_up_no_other(front, num_prompts, n):
    front.inbox.put((1, Generate(prompts=["hello"] * num_prompts, n=n, params=LONG)))
    front.run_until(lambda: len(front.engine.scheduler.running) == 32)
    front.serve(2, SHORT)
    assert front.num_finished(1) == 0


@pytest.mark.parametrize("client", ["another", SHORT.client])
def test_one_clients_many_requests_hold_up_no_short_one(front, client):
    for id in range(1, 41):
        front.inbox.put((id, Generate(prompts=["hello"], params=LONG, client=client)))
    front.run_until(lambda: len(front.engine.scheduler.running) == 32)
    front.serve(99, SHORT)
    assert not any(map(front.num_finished, range(1, 41)))


def test_every_choice_of_a_large_request_gets_its_own_reply(front):
    prompts = [tiny.random_tokens(3, seed) for seed in range(20)]
    alone = [front.serve(id, Generate(prompts=[each], params=greedy(1)))[0] for id, each in enumerate(prompts, 1)]
    together = front.serve(99, Generate(prompts=prompts, n=10, params=greedy(1)))
    assert {output.index: output.token_ids for output in together} == {i: alone[i // 10].token_ids for i in range(200)}


def test_a_short_prompt_passes_a_long_one_and_a_stream_goes_on(front):
    front.inbox.put((1, Generate(prompts=["a"], params=LONG)))
    front.run_until(lambda: len(front.outputs(1)) > 5)
    front.inbox.put((2, Generate(prompts=[tiny.random_tokens(230, 0)], params=greedy(1))))
    front.run_until(lambda: front.events[2])
    before = len(front.outputs(1))
    front.serve(3, SHORT)
    assert not front.outputs(2)
    front.run_until(lambda: front.num_finished(2))
    assert len(front.outputs(1)) - before >= 230 / 16


def test_a_prompt_is_cached_only_for_its_own_salt(front):
    prompts = [tiny.random_tokens(70, 0)]
    tasks = [Generate(prompts=prompts, params=greedy(1), cache_salt=salt) for salt in (b"a", b"b", b"a")]
    assert [front.serve(id, task)[0].cached_tokens for id, task in enumerate(tasks, 1)] == [0, 0, 64]


@pytest.mark.parametrize("kind", SLOW)
def test_slow_preparations_hold_up_no_cheap_one_and_end_when_their_clients_leave(front, kind, monkeypatch):
    def prepare(task, abandoned=None):
        if task is SHORT:
            return usual(task)
        begun.put(None)
        ended.append((abandoned or threading.Event()).wait(20))
        raise FieldError("nobody hears this", "prompt")

    monkeypatch.setattr("foredraft.server.process.loop._PATIENCE_SECONDS", 0.01)
    usual, front.loop._prepare, begun, ended = front.loop._prepare, prepare, queue.SimpleQueue(), []
    for id in range(1, 9):
        front.inbox.put((id, SLOW[kind]))
    front.serve(99, SHORT)
    begun.get(), begun.get()
    assert ended == []
    for id in range(1, 9):
        front.inbox.put((id, None))
    front.run_until(lambda: not front.loop._preparing)
    assert (ended, [front.events[id] for id in range(1, 9)]) == ([True, True], [[]] * 8)


def test_clients_take_turns_at_a_lanes_threads():
    done, order = queue.SimpleQueue(), []
    lane, clients = Lane(Kind.SMALL, lambda id, future: done.put(id)), "aaaaaabbbbbbcd"
    for id, client in enumerate(clients):
        lane.add(client, id, lambda: None)
    assert sorted(clients[done.get()] for _ in range(4)) == [*"aabb"]
    for client in "abab":
        lane.finish(client)
        order.append(clients[done.get()])
    assert sorted(order) == [*"abcd"]


def test_a_task_is_sorted_by_its_cost_without_reading_all_of_it():
    assert [Kind.of(task) for task in SLOW.values()] == list(SLOW)
    assert [Kind.of(task) for task in (SHORT, Tokenize("a", True), Tokenize(IMAGE, True), Detokenize([1] * 9999))] == [
        Kind.SMALL,
        Kind.SMALL,
        Kind.IMAGES,
        Kind.LARGE,
    ]
    small, large = Detokenize([1] * 10**4), Detokenize([1] * 10**5)
    assert work(lambda: Kind.of(large)) < 1.2 * work(lambda: Kind.of(small))
