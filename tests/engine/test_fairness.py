"""Shares of the seats and of the time, on simulated machines whose passes have known prices."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.sequence import Share
from foredraft.engine.pace import Pace
from tests.support.scheduling import advance, request, scheduler_of
from tests.support.work import fuzzing, work

PRICES = {  # of a pass, in seconds
    "narrow cpu": lambda rows: max(0.021, 0.012 + 0.0036 * rows),  # AVX2
    "wide cpu": lambda rows: 0.018 + 0.0002 * rows + 0.0012 * max(0, rows - 12),
    "gpu": lambda rows: 0.008 + 0.00002 * rows,
}


class Machine:
    """Trees take every row that they may, and are wholly accepted, as in a reply that loops."""

    def __init__(self, price="narrow cpu", *, paced=True, seats=32, pages=10_000, max_rows=512):
        self.scheduler, self.price = scheduler_of(pages, seats, max_rows, kept_pages=200), PRICES[price]
        self.ids, self.jobs = itertools.count(), itertools.count()
        self.now, self.passes, self.finished = 0.0, [], {}
        if paced:
            self.scheduler.pace = Pace()
        self.seconds_for(self.ask(40, 8))

    def ask(self, prompt_length, max_tokens, count=1, client="", drafts=0, parting=0):
        """One job."""
        share, requests = Share.of(client, next(self.jobs), max_tokens), []
        for _ in range(count):
            requests.append(each := request(next(self.ids), prompt_length, max_tokens, drafts, parting))
            each.share, each.drafts_vary = share, drafts > 7
            self.scheduler.add(each)
        return requests

    def step(self):
        scheduled, spans = self.scheduler.schedule(), []
        spare_rows = max((each.spare_rows for each in scheduled), default=0)
        for each in scheduled:
            drafted = min(each.max_depth, spare_rows) if each.request.drafts_vary else each.max_depth
            spare_rows -= drafted * each.request.drafts_vary
            spans.append((each.num_tokens + drafted, each.request.num_cached, each.request.prefilling))
            advance(self.scheduler, each, drafted)
        seconds = self.price(sum(rows * (1 + context / 3000) for rows, context, _ in spans))
        self.scheduler.pace.record(spans, seconds)
        self.now += seconds
        self.passes.append(seconds)
        for each in scheduled:
            if len(each.request.tokens) == each.request.max_length:
                self.scheduler.remove(each.request)
                self.finished[each.request] = self.now
        return scheduled

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def seconds_for(self, requests, most_steps=20_000):
        started = self.now
        for _ in range(most_steps):
            if all(each in self.finished for each in requests):
                return self.now - started
            self.step()
        return pytest.fail("they starve")

    def seats(self, side=lambda share: share):
        return sorted(Counter(side(each.share) for each in self.scheduler.running).values())


LOADS = {
    "n of 32": lambda ask: ask(40, 3000, 32, parting=40),
    "n of 32, with trees": lambda ask: ask(40, 3000, 32, drafts=63, parting=40),
    "256 prompts": lambda ask: ask(60, 3000, 256),
    "256 prompts to score": lambda ask: ask(300, 1, 256),
    "a long prompt": lambda ask: ask(8000, 1),
    "40 long prompts": lambda ask: [ask(1500, 1) for _ in range(40)],
    "a stream beside a long prompt": lambda ask: (ask(10, 3000, drafts=63), ask(8000, 1)),
    "100 requests from its own address": lambda ask: [ask(60, 3000) for _ in range(100)],
    "100 medium ones from there": lambda ask: [ask(60, 200) for _ in range(100)],
    "100 requests of another client": lambda ask: [ask(60, 3000, client="other") for _ in range(100)],
}


@pytest.mark.parametrize("price", PRICES)
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("prompt_length", [2, 35])
def test_a_short_request_takes_less_than_ten_times_its_usual_time(price, load, prompt_length):
    machine = Machine(price)
    usual = machine.seconds_for(machine.ask(prompt_length, 2))
    LOADS[load](machine.ask)
    for steps_before in (1, 2, 5, 20) if price == "gpu" else (1, 2, 5, 20, 60):
        machine.run(steps_before)
        just_begun = machine.passes[-1]
        assert just_begun + machine.seconds_for(machine.ask(prompt_length, 2)) < 10 * usual


@pytest.mark.parametrize("price", PRICES)
def test_a_stream_pauses_for_a_few_of_its_gaps_beside_a_long_prompt(price):
    machine = Machine(price)
    (stream,) = machine.ask(10, 9000)
    machine.run(20)
    gap, num_passes, length = machine.passes[-1], len(machine.passes), len(stream.tokens)
    machine.seconds_for(machine.ask(6000, 1))
    assert len(stream.tokens) - length == len(machine.passes) - num_passes
    assert max(machine.passes[num_passes:]) < 5 * gap


@pytest.mark.parametrize("price", PRICES)
@pytest.mark.parametrize(("prompt_length", "max_tokens", "count"), [(60, 100, 100), (20, 300, 32), (3000, 1, 8)])
def test_a_lone_batch_keeps_its_speed(price, prompt_length, max_tokens, count):
    paced, unpaced = Machine(price), Machine(price, paced=False)
    seconds = [machine.seconds_for(machine.ask(prompt_length, max_tokens, count)) for machine in (paced, unpaced)]
    assert seconds[0] < (1.15 if price == "narrow cpu" else 1.1) * seconds[1]  # there no row hides behind the weights
    assert paced.scheduler.num_preemptions == 0


def test_an_offline_job_is_read_in_order_and_in_whole_passes():
    machine = Machine(paced=False)
    (long,) = machine.ask(1100, 1)
    short = request(99, 5, 1)
    short.share = long.share
    machine.scheduler.add(short)
    assert [[each.num_tokens for each in machine.step()] for _ in range(3)] == [[512], [512], [76, 5]]


def test_seats_are_divided_among_clients_and_then_among_their_jobs():
    machine = Machine()
    machine.ask(5, 2000, 256, "a")
    machine.run(30)
    assert machine.seats() == [32]
    for _ in range(2):
        machine.ask(5, 2000, 64, "b")
    machine.run(30)
    assert machine.seats() == [8, 8, 16]
    for _ in range(50):
        machine.ask(5, 2000, client="c")
    machine.run(30)
    assert machine.seats(lambda share: share.client) == [10, 11, 11]
    num_preemptions = machine.scheduler.num_preemptions
    machine.run(100)
    assert machine.scheduler.num_preemptions == num_preemptions


@pytest.mark.parametrize("client", ["a", "b"])
def test_a_free_seat_goes_to_nobody_who_would_lose_it_again(client):
    machine, lengths = Machine("gpu"), itertools.cycle(range(4, 17))
    short, long = [], []
    for step in range(400):
        while sum(each not in machine.finished for each in short) < 40:
            short += machine.ask(20 + next(lengths), next(lengths), client="a")
        while sum(each not in machine.finished for each in long) < 40:
            long += machine.ask(300, 260, client=client)
        if step == 30:
            num_preemptions = machine.scheduler.num_preemptions
        machine.step()
    assert machine.scheduler.num_preemptions == num_preemptions
    assert all(each in machine.finished for each in (*short[:100], *long[:8]))


def test_replies_of_several_sizes_give_a_client_no_more_seats():
    machine = Machine("gpu")
    for max_tokens in (16, 200, 2000):
        machine.ask(5, max_tokens, 100, "a")
    machine.ask(5, 2000, 100, "b")
    machine.run(10)
    assert machine.seats(lambda share: share.client) == [16, 16]


def test_a_batch_that_holds_every_page_makes_way():
    machine = Machine(pages=40)
    machine.ask(100, 900, 32)
    machine.run(100)
    assert machine.scheduler.pages.num_available < 7
    machine.seconds_for(machine.ask(200, 2), most_steps=40)


def test_a_lone_seat_goes_round():
    machine = Machine(seats=1)
    batch, many = machine.ask(3, 3, 50, "a"), [machine.ask(2, 3, client="b") for _ in range(50)]
    machine.seconds_for(machine.ask(9, 3, client="c"))
    assert sum(each in machine.finished for each in itertools.chain(batch, *many)) <= 4


def test_a_turn_of_a_conversation_counts_as_short_if_its_past_is_cached():
    machine = Machine()
    machine.seconds_for(machine.ask(3000, 1, parting=3000))
    machine.ask(1500, 1)
    machine.run(1)
    machine.seconds_for(machine.ask(3005, 1, parting=3000), most_steps=15)


def test_a_short_prompt_does_not_wait_for_a_long_one_that_begins_alike_and_is_passed_over():
    machine = Machine()
    machine.ask(2000, 1)
    machine.run(1)
    machine.ask(100, 1, parting=70)
    machine.run(1)
    machine.ask(90, 1)
    (alike,) = machine.ask(75, 1, parting=70)
    machine.seconds_for([alike], most_steps=25)


@fuzzing(40)
@given(
    st.integers(1, 6),
    st.integers(8, 30),
    st.sampled_from([4, 9, 512]),
    st.sampled_from(["a", "b"]),
    st.sampled_from([0, 3]),
    st.randoms(use_true_random=True),
)
def test_a_long_request_finishes_in_an_endless_flood_of_short_ones(seats, pages, max_rows, client, drafts, random):
    machine = Machine(seats=seats, pages=pages, max_rows=max_rows)
    for step in range(3000):
        while machine.scheduler.backlog.num_waiting < 4:
            max_tokens = random.choice([1, 3, 9, 17])
            machine.ask(random.randint(1, 9), max_tokens, random.randint(1, 3), random.choice("ac"), drafts)
        if step == 10:
            (long,) = machine.ask(200, 32 * 8 - 200, client=client, drafts=drafts)
        assert machine.step()
        if step > 10 and long in machine.finished:
            return
    pytest.fail("it starves")


def test_a_long_queue_of_one_client_adds_nothing_to_a_pass():
    def work_of_a_pass(num_waiting):
        machine = Machine("gpu")
        for _ in range(32 + num_waiting):
            machine.ask(5, 500)
        machine.run(20)
        return work(machine.scheduler.schedule)

    assert work_of_a_pass(1000) < 1.2 * work_of_a_pass(10)
