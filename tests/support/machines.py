"""A simulated machine for the planner, where rows and drafts have known prices and drafters a known skill."""

import json
import random

from foredraft.core.batch import Draft, chain_parents
from foredraft.engine.planning.costs import DENSE, Load
from foredraft.engine.planning.outlook import Crowd
from foredraft.engine.planning.planner import Bid, Planner, Times
from foredraft.engine.planning.source import Source


def cpu(rows):
    """Seconds: bound by memory up to 12 rows, and then by arithmetic."""
    return 0.018 + 0.0002 * rows + 0.0012 * max(0, rows - 12)


def crowd(requests, prefill_rows=0, spare_rows=400, **fields):
    return Crowd(Load(requests + prefill_rows, 0, 0, requests), requests, [0] * requests, spare_rows, **fields)


class Machine:
    """The target's tokens are all 0. A drafter claims `claim` for each token, and is right with probability `skill`."""

    def __init__(self, pass_seconds=cpu, draft_seconds=0.002, recording_seconds=0, build=DENSE, seed=0):
        self.planner, self.random = Planner([Source(7)], build), random.Random(seed)
        self.pass_seconds, self.draft_seconds, self.recording_seconds = pass_seconds, draft_seconds, recording_seconds
        self.sizes = set()
        self.unread_rows = 0

    def after(self, earlier):
        self.planner.recall(json.loads(json.dumps(earlier.planner.as_json())))
        return self

    def drafting_seconds(self, requests, depth):
        return self.draft_seconds * (1 + requests * depth / 8) if depth else 0

    def run(self, steps, requests=1, skill=0.7, claim=0.7):
        """The speed beside plain decoding's, the share of steps with a drafter pass, and the mean draft's size."""
        tokens = seconds = passes = nodes = 0
        for _ in range(steps):
            if self.planner.rests:
                self.planner.rest(requests)
                tokens, seconds = tokens + requests, seconds + self.pass_seconds(requests)
                continue
            plan = self.planner.begin(crowd(requests, others_wait=True, unread_rows=[self.unread_rows]))
            (depth,) = plan.depths
            self.unread_rows *= not depth
            asked = requests if plan.probed is None else 1
            bids = [Bid([self._draft(depth, skill, claim) if n < asked else None], 63, 0, 0) for n in range(requests)]
            drafts = self.planner.select(plan, bids)
            gained = [[0] * (1 + draft.num_right([0] * 7)) for draft in drafts]
            rows = sum(1 + len(draft.tokens) for draft in drafts)
            drafting = self.drafting_seconds(asked, depth)
            recording = 0 if rows in self.sizes else self.recording_seconds
            self.sizes.add(rows)
            spent = self.pass_seconds(rows) * self.random.uniform(0.95, 1.05)
            self.planner.learn(plan, gained, Times(spent, recording, [drafting]))
            tokens, seconds = tokens + sum(map(len, gained)), seconds + spent + drafting + recording
            passes, nodes = passes + bool(depth), nodes + rows / requests - 1
        return tokens / seconds * self.pass_seconds(requests) / requests, passes / steps, nodes / steps

    def best_fixed_chain(self, requests, skill):
        def speed(depth):
            seconds = self.pass_seconds(requests * (1 + depth)) + self.drafting_seconds(requests, depth)
            return sum(skill**i for i in range(depth + 1)) / seconds

        return max(map(speed, range(8))) / speed(0)

    def _draft(self, depth, skill, claim):
        guesses = [int(self.random.random() > skill) for _ in range(depth)]
        return Draft(guesses, chain_parents(depth), chances=[claim] * depth) if depth else None
