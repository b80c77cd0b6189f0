"""Prometheus metrics, under vLLM's names where it has them."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from foredraft.server.process.traffic import Load
from foredraft.tasks.outputs import Step

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._loads: dict[int, Load] = {}  # by engine, of those that run
        self._gauge("num_engines", "Engines that take requests.", lambda: len(self._loads))
        self._gauge("num_requests_running", "Sequences in the batch.", lambda: self._total("running"))
        self._gauge("num_requests_waiting", "Sequences in the queue.", lambda: self._total("waiting"))
        self._gauge(
            "kv_cache_usage_perc",
            "Share of pages in use, up to 1.",
            lambda: self._total("used_pages") / max(1, self._total("num_pages")),
        )
        self._gauge(
            "prefix_cache_pages", "Unused pages that are kept for their prefix.", lambda: self._total("idle_pages")
        )
        self._preemptions = self._counter("num_preemptions", "Times that a sequence gave up its pages.")
        self.finished = self._counter("request_success", "Finished sequences.", "finished_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in prompts.")
        self.cached_tokens = self._counter("prefix_cache_hits", "Of those, the ones that came from the prefix cache.")
        self.generated_tokens = self._counter("generation_tokens", "Tokens in replies.")
        self._drafts = self._counter("spec_decode_num_drafts", "Steps that carried a draft.")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Drafted tokens.")
        self._accepted = self._counter(
            "spec_decode_num_accepted_tokens", "Drafted tokens kept, but for a reply's last."
        )
        self._by_position = self._counter("spec_decode_num_accepted_tokens_per_pos", "The same, from 0.", "position")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request to a sequence's first token.")
        self.latency = self._histogram("e2e_request_latency_seconds", "From a request to a sequence's last token.")

    def record_load(self, engine: int, load: Load | None) -> None:
        """None for an engine that has died."""
        before = self._loads.pop(engine, None)
        if load:
            self._preemptions.inc(load.preemptions - (before.preemptions if before else 0))
            self._loads[engine] = load

    def record_step(self, step: Step, num_tokens: int) -> None:
        """Accept length is read as 1 + accepted / drafts, so a drafted token that ends a reply counts as that 1."""
        if step.num_drafted:
            num_accepted = min(step.num_accepted, num_tokens - 1)
            self._drafts.inc()
            self._drafted.inc(step.num_drafted)
            self._accepted.inc(num_accepted)
            for position in range(step.depth):
                self._by_position.labels(position).inc(position < num_accepted)

    def _total(self, field: str) -> int:
        return sum(getattr(load, field) for load in self._loads.values())

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"foredraft:{name}", meaning, registry=self.registry).set_function(read)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"foredraft:{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"foredraft:{name}", meaning, buckets=_SECONDS, registry=self.registry)
