"""The planner on a simulated machine, where rows and drafts have known prices and drafters a known skill."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.core.batch import CONTEXT, Draft, chain_parents
from foredraft.engine.planning.candidates import merge, to_draft
from foredraft.engine.planning.costs import Load, PassCosts
from foredraft.engine.planning.effort import Effort
from foredraft.engine.planning.planner import Bid, Planner
from foredraft.engine.planning.trust import Trust
from tests.support.strategies import path_to, tree_parents
from tests.support.tiers import quick_only
from tests.support.work import fuzzing


def cpu(rows):
    """Seconds: bound by memory up to 12 rows, and then by arithmetic."""
    return 0.018 + 0.0002 * rows + 0.0012 * max(0, rows - 12)


class Machine:
    """The target's tokens are all 0. A drafter claims `claim` for each token, and is right with probability `skill`."""

    def __init__(self, pass_seconds=cpu, draft_seconds=0.002):
        self.planner, self.random = Planner([7]), random.Random(0)
        self.pass_seconds, self.draft_seconds = pass_seconds, draft_seconds

    def run(self, steps, requests=1, skill=0.7, claim=0.7):
        """The speed beside plain decoding's, the share of steps with a drafter pass, and the mean draft's size."""
        tokens = seconds = passes = nodes = 0
        for _ in range(steps):
            plan = self.planner.begin(Load(requests, 0, 0), requests)
            (depth,) = plan.depths
            guesses = [[int(self.random.random() > skill) for _ in range(depth)] for _ in range(requests)]
            bids = [Bid([Draft(each, chain_parents(depth), chances=[claim] * depth)], 63, 0, 0) for each in guesses]
            drafts = self.planner.select(plan, bids, 512 - requests)
            gained = [[0] * (1 + draft.num_right([0] * 7)) for draft in drafts]
            rows = sum(1 + len(draft.tokens) for draft in drafts)
            drafting = self.draft_seconds * (1 + requests * depth / 8) if depth else 0
            spent = self.pass_seconds(rows) * self.random.uniform(0.95, 1.05)
            self.planner.learn(plan, gained, [(drafting, requests * bool(depth))], spent)
            tokens, seconds = tokens + sum(map(len, gained)), seconds + spent + drafting
            passes, nodes = passes + bool(depth), nodes + rows / requests - 1
        return tokens / seconds * self.pass_seconds(requests) / requests, passes / steps, nodes / steps


def best_fixed_chain(machine, requests, skill):
    def speed(depth):
        drafting = machine.draft_seconds * (1 + requests * depth / 8) if depth else 0
        return sum(skill**i for i in range(depth + 1)) / (machine.pass_seconds(requests * (1 + depth)) + drafting)

    return max(map(speed, range(8))) / speed(0)


@pytest.mark.parametrize("requests", [*quick_only([1, 8, 32], 1, 32), pytest.param(4, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("skill", "claim"), [(0.7, 0.7), (0.9, 0.6), (0.3, 0.9), (0, 0.9)])
@pytest.mark.parametrize("pass_seconds", [cpu, lambda rows: 0.01 + 0.00001 * rows, lambda rows: 0.005 + 0.01 * rows])
def test_it_comes_near_the_best_fixed_chain_on_any_machine(pass_seconds, requests, skill, claim):
    machine = Machine(pass_seconds)
    machine.run(100, requests, skill, claim)
    speed, _, _ = machine.run(400 if requests > 4 else 1000, requests, skill, claim)
    assert speed > max(0.95, 0.88 * best_fixed_chain(machine, requests, skill))


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_drafter_is_not_paid_for_where_one_row_alone_is_faster(seed):
    machine = Machine(lambda rows: 0.027 + 0.007 * (rows > 1) + 0.0004 * rows)
    machine.random.seed(seed)
    machine.run(100, skill=0.15, claim=0.2)
    assert machine.run(600, skill=0.15, claim=0.2)[0] > 0.95


@pytest.mark.parametrize(("requests", "prefill_rows", "depth"), [(1, 500, 7), (16, 20, 7), (16, 496, 0)])
def test_a_crowd_does_not_draft_beside_a_long_prefill(requests, prefill_rows, depth):
    assert Planner([7]).begin(Load(requests + prefill_rows, 0, 0), requests).depths == [depth]


def test_it_stops_drafting_under_load_and_comes_back():
    machine = Machine()
    assert machine.run(100)[1] == 1
    assert machine.run(300, requests=64)[1] < 0.15
    assert machine.run(20)[1] == 1


def test_it_rests_a_drafter_that_has_turned_bad_until_it_is_good_again():
    machine = Machine()
    machine.run(300, skill=0)
    assert machine.run(200, skill=0)[1] < 0.15
    machine.run(300, skill=0.8)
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
    for _ in range(30_000):
        rows = generator.randint(1, 16)
        costs.record(Load(rows, 0, 0), cpu(rows) * generator.lognormvariate(0, 0.3))
    assert costs.of(Load(1, 0, 0)) == pytest.approx(1, abs=0.3)
    assert costs.of(Load(12, 0, 0)) / costs.of(Load(4, 0, 0)) == pytest.approx(cpu(12) / cpu(4), rel=0.1)


def test_a_drafter_that_pays_only_in_depth_comes_back():
    effort, depths = Effort(15), []
    for worth in [0] * 300 + [0.15] * 500:
        if depth := effort.choose(rate=1):
            effort.record(depth, [worth] * depth, 0.5 + 0.001 * depth, 1)
        effort.end_step(1)
        depths.append(depth)
    assert (depths[200:300].count(0) > 90, set(depths[-100:])) == (True, {15})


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
    planner = Planner([10, 10])
    plan = planner.begin(Load(len(offers), 0, 0), len(offers))
    chosen = planner.select(plan, [Bid([one, other], most, 0, 0) for one, other, most in offers], spare_rows)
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
        plan = planner.begin(Load(1, 0, 0), 1)
        planner.select(plan, [Bid([Draft([1], [CONTEXT], chances=[0.5])], 1, 0, 0, salt)], 9)
        planner.learn(plan, [[outcome]], [(0, 0)], None)
        return plan.roots[0].children[1].chance

    planner = Planner([1])
    first, *_, last = [chance(planner, b"a", 2) for _ in range(20)]
    assert last < first / 2
    assert chance(planner, b"b", 1) == first


def test_a_first_crowd_is_not_taken_for_a_slower_machine():
    costs = PassCosts()
    for rows in (*[4] * 30, *[60] * 12):
        costs.record(Load(rows, 0, 0), 0.02 + 0.0055 * rows)
    assert costs.of_more_rows(32, 1)[1] * costs.slowness == pytest.approx(0.0055, rel=0.1)
