"""The planner on a simulated machine, where rows and drafts have known prices and drafters a known skill."""

import itertools
import random
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.batch import CONTEXT, Draft
from foredraft.engine.planning.candidates import merge, to_draft
from foredraft.engine.planning.costs import DENSE, Build, Load, PassCosts
from foredraft.engine.planning.planner import Bid, Planner, Times
from foredraft.engine.planning.source import Source
from foredraft.engine.planning.trust import Trust
from tests.support.machines import Machine, cpu, crowd
from tests.support.strategies import path_to, tree_parents
from tests.support.tiers import quick_only
from tests.support.work import fuzzing


def quantised(rows):
    """Each row costs, and each tile of 12 unpacks the weights again."""
    return 0.009 + 0.001 * rows + 0.0015 * ((rows - 1) // 12)


MOE = Build(experts=0.45, chosen_share=1 / 32)


def moe(rows):
    return 0.011 + 0.009 * 32 * (1 - (31 / 32) ** rows)


@pytest.mark.parametrize("requests", [*quick_only([1, 8, 32], 1, 32), pytest.param(4, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("skill", "claim"), [(0.7, 0.7), (0.9, 0.6), (0.3, 0.9), (0, 0.9)])
@pytest.mark.parametrize("pass_seconds", [cpu, lambda rows: 0.01 + 0.00001 * rows, lambda rows: 0.005 + 0.01 * rows])
def test_it_comes_near_the_best_fixed_chain_on_any_machine(pass_seconds, requests, skill, claim):
    machine = Machine(pass_seconds)
    machine.run(100, requests, skill, claim)
    speed, _, _ = machine.run(400 if requests > 4 else 1000, requests, skill, claim)
    assert speed > max(0.95, 0.88 * machine.best_fixed_chain(requests, skill))


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_drafter_is_not_paid_for_where_one_row_alone_is_faster(seed):
    machine = Machine(lambda rows: 0.027 + 0.007 * (rows > 1) + 0.0004 * rows)
    machine.random.seed(seed)
    machine.run(100, skill=0.15, claim=0.2)
    assert machine.run(600, skill=0.15, claim=0.2)[0] > 0.95


@pytest.mark.parametrize(("requests", "prefill_rows", "drafts"), [(1, 500, True), (16, 20, True), (16, 496, False)])
def test_a_crowd_does_not_draft_beside_a_long_prefill(requests, prefill_rows, drafts):
    planner = Planner([Source(7)], Build(row=0.005))
    assert any(planner.begin(crowd(requests, prefill_rows, others_wait=True)).depths) == drafts


def test_it_stops_drafting_under_load_and_comes_back():
    machine = Machine()
    machine.run(5)
    assert machine.run(100)[1] == 1
    assert machine.run(300, requests=64)[1] < 0.15
    machine.run(1)
    assert machine.run(20)[1] == 1


def test_it_rests_a_drafter_that_has_turned_bad_until_it_is_good_again():
    machine = Machine()
    machine.run(300, skill=0)
    assert machine.run(200, skill=0)[1] < 0.15
    machine.run(300, skill=0.8)
    assert machine.run(100, skill=0.8)[1] == 1


def test_a_resting_drafter_with_a_long_context_to_read_is_tried_again_but_not_soon():
    misled = Machine()
    misled.run(300, skill=0)
    machine = Machine().after(misled)
    machine.unread_rows = 3000
    assert machine.run(200, skill=0.8)[1] == 0
    machine.run(2500, skill=0.8)
    assert machine.run(100, skill=0.8)[1] == 1


def test_costs_are_learned_although_the_machines_speed_drifts():
    costs, generator = PassCosts(), random.Random(0)
    for step in range(1500):
        rows, context = generator.randint(1, 30), generator.choice([100, 4000])
        seconds = (cpu(rows) + 2e-7 * rows * context) * (1.5 if step // 170 % 2 else 1)
        costs.record(Load(rows, context, rows * context), seconds * (9 if step % 50 == 0 else 1))
    for rows, context in itertools.product((4, 12, 24), (100, 4000)):
        ratio = costs.of(Load(rows, context, rows * context)) / costs.of(Load(1, 100, 100))
        assert ratio == pytest.approx((cpu(rows) + 2e-7 * rows * context) / cpu(1), rel=0.08)


@pytest.mark.slow
def test_the_unit_of_cost_does_not_wander_in_a_long_noisy_run():
    costs, generator = PassCosts(), random.Random(0)
    errors = []
    for _ in range(30_000):
        rows = generator.randint(1, 16)
        costs.record(Load(rows, 0, 0), cpu(rows) * generator.lognormvariate(0, 0.3))
        errors.append(costs.of(Load(12, 0, 0)) / costs.of(Load(4, 0, 0)) * cpu(4) / cpu(12) - 1)
    assert costs.of(Load(1, 0, 0)) == pytest.approx(1, abs=0.3)
    assert np.percentile(np.abs(errors), 50) < 0.1
    assert np.percentile(np.abs(errors), 90) < 0.2


def test_a_drafter_that_pays_only_in_depth_comes_back():
    machine = Machine(lambda rows: 0.01 + 0.00001 * rows)
    machine.drafting_seconds = lambda requests, depth: 0.012 + 0.00001 * depth if depth else 0
    machine.run(200, skill=0, claim=0.9)
    assert machine.run(100, skill=0, claim=0.9)[1] < 0.1
    machine.run(1000, skill=0.9, claim=0.9)
    assert machine.run(100, skill=0.9, claim=0.9)[2] > 6.5


def test_agreement_and_disagreement_are_trusted_by_their_outcomes():
    trust, generator = Trust(), random.Random(0)
    for _ in range(2000):
        agree = generator.random() < 0.5
        root = merge([Draft([1], [CONTEXT], chances=[0.5]), Draft([1 if agree else 2], [CONTEXT], chances=[0.5])])
        trust.rate(root, 0, 0)
        trust.learn(root, generator.choices([1, 2, 3], [0.95, 0, 0.05] if agree else [0.3, 0.1, 0.6]))
        chances = {token: node.chance for token, node in root.children.items()}
        assert _ < 1000 or chances == pytest.approx({1: 0.95} if agree else {1: 0.3, 2: 0.1}, abs=0.1)


@st.composite
def drafts(draw):
    parents = draw(tree_parents(max_size=10))
    sized = {"min_size": len(parents), "max_size": len(parents)}
    tokens, chances = st.lists(st.integers(0, 2), **sized), st.lists(st.floats(0.01, 1), **sized)
    return Draft(draw(tokens), parents, chances=draw(chances))


def paths(draft):
    return [tuple(draft.tokens[node] for node in path_to(draft.parents, leaf)) for leaf in range(len(draft.tokens))]


@fuzzing(50)
@given(st.lists(drafts(), min_size=1, max_size=3))
def test_a_merged_tree_has_every_path_once(sources):
    merged = to_draft(merge(sources[1:], predicted=sources[0], verified=True))
    assert sorted(paths(merged)) == sorted({path for draft in sources for path in paths(draft)})
    assert {paths(merged)[node] for node in merged.predicted} == set(paths(sources[0]))


@fuzzing(50)
@given(st.lists(st.tuples(drafts(), drafts(), st.integers(0, 9)), min_size=1, max_size=4), st.integers(0, 20))
def test_the_chosen_nodes_are_the_likeliest_and_fit(offers, spare_rows):
    planner = Planner([Source(10), Source(10)])
    plan = planner.begin(crowd(len(offers), spare_rows=spare_rows))
    chosen = planner.select(plan, [Bid([one, other], most, 0, 0) for one, other, most in offers])
    assert sum(len(draft.tokens) for draft in chosen) == plan.load.rows - len(offers) <= spare_rows
    for draft, root, (_, _, most) in zip(chosen, plan.roots, offers, strict=True):
        assert len(draft.tokens) <= most
        kept, left = [root], []
        for node in kept:
            for child in node.children.values():
                (kept if child.verified else left).append(child)
        assert min(node.chance for node in kept) >= max((node.chance for node in left), default=0)


def test_how_well_one_salts_text_is_guessed_does_not_change_the_chances_of_another():
    def chance(planner, salt, outcome):
        plan = planner.begin(crowd(1))
        planner.select(plan, [Bid([Draft([1], [CONTEXT], chances=[0.5])], 1, 0, 0, salt)])
        planner.learn(plan, [[outcome]], None)
        return plan.roots[0].children[1].chance

    planner = Planner([Source(1)])
    first, *_, last = [chance(planner, b"a", 2) for _ in range(20)]
    assert last < first / 2
    assert chance(planner, b"b", 1) == first
    later = Planner([Source(1)])
    later.recall(planner.as_json())
    assert chance(later, b"", 1) == chance(later, b"a", 1) == first


def test_a_first_crowd_is_not_taken_for_a_slower_machine():
    costs = PassCosts()
    for rows in (*[4] * 30, *[60] * 12):
        costs.record(Load(rows, 0, 0), 0.02 + 0.0055 * rows)
    assert costs.of_more_rows(Load(32, 0, 0), 1)[1] * costs.slowness == pytest.approx(0.0055, rel=0.1)


def test_one_long_prefill_tells_that_a_crowds_rows_are_dear():
    machine = Machine()
    machine.planner.learn_prefill(Load(500, 0, 0, 32), Times(cpu(500)))
    assert machine.run(30, requests=32)[0] > 0.98


def test_a_rows_cost_is_learned_to_grow_with_its_context():
    costs, generator = PassCosts(), random.Random(0)
    for _ in range(60):
        rows = generator.randint(1, 12)
        costs.record(Load(rows, 16_000, rows * 16_000), cpu(rows) + 0.016 + 0.012 * rows)
    price = costs.of_more_rows(Load(1, 16_000, 16_000), 8)[8] / 8 + costs.of_attention(16_000)
    assert price * costs.slowness == pytest.approx(0.0122, rel=0.1)


def test_a_new_tile_is_learned_to_cost_more_than_a_row():
    costs, generator = PassCosts(), random.Random(0)
    for _ in range(300):
        rows = generator.randint(8, 18)
        costs.record(Load(rows, 0, 0), quantised(rows) * generator.uniform(0.95, 1.05))
    last, first_of_next = np.diff(costs.of_more_rows(Load(11, 0, 0), 2)) * costs.slowness
    assert (last, first_of_next) == pytest.approx((0.001, 0.0025), rel=0.3)


@pytest.mark.parametrize("pass_seconds", [cpu, quantised, moe])
def test_a_short_job_is_near_the_best_fixed_chain_from_its_first_step(pass_seconds):
    machines = [Machine(pass_seconds, build=MOE if pass_seconds is moe else DENSE, seed=seed) for seed in range(6)]
    speed = mean(machine.run(60, skill=0.8, claim=0.8)[0] for machine in machines)
    assert speed > 0.88 * machines[0].best_fixed_chain(1, 0.8)


@pytest.mark.parametrize("pass_seconds", [cpu, quantised])
def test_a_useless_drafter_costs_a_short_job_little_and_a_later_one_less(pass_seconds):
    first = Machine(pass_seconds)
    speed = first.run(200, skill=0)[0]
    assert 0.97 < speed < Machine(pass_seconds).after(first).run(200, skill=0)[0] > 0.985


@pytest.mark.parametrize(
    ("earlier", "skill"),
    [(cpu, 0), (lambda rows: 0.02 * rows, 0.7), (lambda rows: 0.02, 0.7)],
    ids=["text", "dear", "free"],
)
def test_what_was_wrongly_remembered_is_soon_corrected(earlier, skill):
    misled = Machine(earlier)
    misled.run(300, skill=skill)
    machines = [Machine(quantised, 0.001, seed=seed).after(misled) for seed in range(4)]
    for machine in machines:
        machine.run(40, skill=0.8)
    speed = mean(machine.run(100, skill=0.8)[0] for machine in machines)
    assert speed > 0.85 * machines[0].best_fixed_chain(1, 0.8)


def test_dear_recordings_make_a_short_job_keep_to_few_sizes():
    free, dear = Machine(lambda rows: 0.02 + 0.0005 * rows), Machine(lambda rows: 0.02 + 0.0005 * rows, 0.002, 0.02)
    for machine in free, dear:
        for step in range(40):
            machine.run(1, requests=3, skill=0.7, claim=0.5 + step % 10 / 20)
    assert 2 * len(dear.sizes) <= len(free.sizes)


@pytest.mark.parametrize("others_wait", [False, True])
def test_a_batch_that_is_running_out_gives_its_rows_to_the_request_that_will_end_last(others_wait):
    planner = Planner([Source(1)])
    plan = planner.begin(crowd(2, spare_rows=1, others_wait=others_wait))
    bids = [
        Bid([Draft([1], [CONTEXT], chances=[claim])], 1, 0, 0, steps_left=left) for claim, left in [(0.9, 9), (0.6, 90)]
    ]
    assert [len(draft.tokens) for draft in planner.select(plan, bids)] == ([1, 0] if others_wait else [0, 1])


def test_a_row_of_a_moe_is_priced_by_the_experts_that_it_adds():
    prices = np.diff(PassCosts(MOE).of_more_rows(Load(1, 0, 0), 64))
    assert prices[2] > 10 * np.diff(PassCosts().of_more_rows(Load(1, 0, 0), 4))[2]
    assert prices[2] > 1.8 * prices[30] > 3 * prices[60]


@pytest.mark.parametrize("sharing", [0.3, 1])
def test_it_learns_how_many_experts_a_drafts_rows_share(sharing):
    def seconds(load):
        apart = moe(load.requests)
        return apart + sharing * (moe(load.rows) - apart)

    costs, generator = PassCosts(MOE), random.Random(0)
    for _ in range(100):
        requests = generator.choice([1, 2, 6])
        load = Load(requests + generator.randint(0, 6), 0, 0, requests)
        costs.record(load, seconds(load) * generator.uniform(0.95, 1.05))
    for load in Load(6, 0, 0, 1), Load(6, 0, 0, 6), Load(12, 0, 0, 6):
        assert costs.of(load) * costs.slowness == pytest.approx(seconds(load), rel=0.08)
