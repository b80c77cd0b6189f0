"""A generation as every API sees it: a stream of events, and its usage."""

import time
from dataclasses import replace

from foredraft.server.errors import ApiError
from foredraft.server.metrics import Metrics
from foredraft.server.process.link import Job
from foredraft.tasks.events import Narrator, Progress, Usage
from foredraft.tasks.outputs import Accepted, Output
from foredraft.tasks.task import Generate


class Generation:
    def __init__(
        self, task: Generate, job: Job, accepted: Accepted, metrics: Metrics, started: float, *, whole_calls: bool
    ) -> None:
        """`whole_calls` is for an API that has no place for a part of one."""
        self.task = task
        self.accepted = accepted
        self.started = started
        self.usage = Usage(prompt=sum(map(len, accepted.prompt_tokens)))
        self.token_ids: list[list[int]] = [[] for _ in range(task.num_choices)]
        self.first_token_at: float | None = None
        self.finish_reasons: set[str] = set()
        self.failure: ApiError | None = None
        self._num_steps = 0
        self._job = job
        self._metrics = metrics
        self._narrators = [Narrator.of(task, accepted, whole_calls=whole_calls) for _ in self.token_ids]
        self._num_open = task.num_choices

    @property
    def is_over(self) -> bool:
        return not self._num_open

    @property
    def accept_length(self) -> float:
        """A choice's first token comes from its prompt's pass, which is no step."""
        num_begun = sum(map(bool, self.token_ids))
        return (self.usage.completion - num_begun) / self._num_steps if self._num_steps else 1.0

    async def next(self) -> Progress:
        """It loses nothing if it is cancelled."""
        try:
            output: Output = await self._job.next()
        except ApiError as error:
            self.failure = error
            raise
        if self.task.only_scores:
            output = replace(output, text="", token_ids=[], logprobs=[], finish_reason="length")
        self._num_open -= output.finish_reason is not None
        self._count(output)
        self.token_ids[output.index] += output.token_ids
        return Progress(self._narrators[output.index].events(output), output)

    def _count(self, output: Output) -> None:
        usage, metrics, step, seconds = self.usage, self._metrics, output.step, time.monotonic() - self.started
        if self.token_ids[output.index]:
            self._num_steps += 1
        else:
            self.first_token_at = self.first_token_at or self.started + seconds
            metrics.first_token.observe(seconds)
            if output.index % self.task.n == 0:  # a prompt counts once for all of its choices
                usage.cached += output.cached_tokens
                metrics.cached_tokens.inc(output.cached_tokens)
                metrics.prompt_tokens.inc(len(self.accepted.prompt_tokens[output.index // self.task.n]))
        usage.drafted += step.num_drafted
        usage.accepted += step.num_accepted
        usage.predicted += step.num_predicted
        usage.predicted_accepted += step.num_predicted_accepted
        usage.completion += len(output.token_ids)
        metrics.generated_tokens.inc(len(output.token_ids))
        metrics.record_step(step, len(output.token_ids))
        if output.finish_reason:
            self.finish_reasons.add(output.finish_reason)
            usage.reasoning += output.reasoning_tokens
            metrics.finished.labels(output.finish_reason).inc()
            metrics.latency.observe(seconds)
