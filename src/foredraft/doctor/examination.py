"""Checks a pair, measures it as configured and under each suspect, and names what is clearly better."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from foredraft.doctor.suspects import suspects
from foredraft.drafters.selection import Selected
from foredraft.engine.health import POOR_ACCEPT_LENGTH
from foredraft.engine.loading import Loaded
from foredraft.engine.probe import PROMPTS, Probe
from foredraft.engine.replay import Acceptance

_REPLY_TOKENS = 96
_MIN_GAIN = 0.01  # of the accept length
_MIN_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Trial:
    setting: str
    value: str
    accept_length: float
    gain: float  # over the configured drafter, as a share of its accept length, with every token as an anchor
    clearly_better: bool
    fix: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    model: str
    drafter: str
    method: str | None = None
    layout: str | None = None
    layout_source: str | None = None
    draft_tokens: int | None = None
    accept_length: float | None = None
    trials: list[Trial] = field(default_factory=list)
    fault: str | None = None


def examine(loaded: Loaded, selected: Selected, report: Callable[[float], None]) -> Diagnosis:
    """`loaded` has the selected drafter, so its sizes and tensors have passed. `report` gets the share done."""
    target, layout, (drafter,) = loaded.target, loaded.layout, loaded.drafters
    others = list(suspects(selected.features, layout.name, target.spec)) if selected.features and layout else []
    taps = [*drafter.taps, *(tap for other in others for tap in other.drafter.spec.taps)]
    probe = Probe(target, loaded.tokenizer, loaded.limits(), taps, len(PROMPTS), _REPLY_TOKENS)
    configured = probe.measure(drafter, loaded.draft_tokens)
    trials = []
    for number, other in enumerate(others):
        report(0.35 + 0.65 * number / len(others))
        found = probe.measure(other.drafter.load(target, loaded.draft_precision, other.layout), loaded.draft_tokens)
        trials.append(Trial(other.setting, other.value, found.accept_length, *compare(found, configured), other.fix))
    report(1)
    return Diagnosis(
        model=target.spec.name,
        drafter=selected.name,
        method=selected.method,
        layout=layout.name if layout else None,
        layout_source=layout.source if layout else None,
        draft_tokens=loaded.draft_tokens,
        accept_length=configured.accept_length,
        trials=trials,
        fault=_fault(configured.accept_length, trials, selected.method),
    )


def compare(found: Acceptance, configured: Acceptance) -> tuple[float, bool]:
    """The gain, and whether it is clear. Anchors in a reply are not independent, so the error is taken over replies."""
    differences = [new - old for new, old in zip(found.totals, configured.totals, strict=True)]
    gain = sum(differences) / max(1, configured.num_anchors + sum(configured.totals))
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return gain, gain >= _MIN_GAIN and statistics.mean(differences) > _MIN_STANDARD_ERRORS * standard_error


def _fault(accept_length: float, trials: list[Trial], method: str) -> str | None:
    if best := max((trial for trial in trials if trial.clearly_better), key=lambda trial: trial.gain, default=None):
        return (
            f"wrong {best.setting}: with {best.value}, the accept length goes from {accept_length:.2f} to "
            f"{best.accept_length:.2f}; {best.fix}"
        )
    if accept_length < POOR_ACCEPT_LENGTH:
        cause = (
            "a fine-tune may have left the MTP head behind, so"
            if method == "mtp"
            else "the drafter was probably made for another model, so use this model's own, or"
        )
        fault = f"the accept length is only {accept_length:.2f}, and no single setting mends it"
        return f"{fault}; {cause} `foredraft train` one"
    return None
