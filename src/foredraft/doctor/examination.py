"""Checks a pair, measures it as configured and under each suspect, and names what is clearly better."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foredraft.doctor.suspects import suspects
from foredraft.drafters.selection import Selected
from foredraft.engine.health import POOR_ACCEPT_LENGTH
from foredraft.engine.loading import Loaded
from foredraft.engine.probe import Probe, Questions, built_in
from foredraft.engine.prompts import encode_prompts
from foredraft.engine.replay import LEAST_GAIN, compare
from foredraft.prompts import Prompt

_REPLY_TOKENS = 96
_NARROW_SHARE = 1 / 3  # of the tokens that it gained in training
_LEAST_GAIN_IF_NARROW = 0.1  # on text that a drafter does not know, any change may help a little
_KNOWS_OTHER_TEXT = "the drafter knows other text, so `foredraft train` one on prompts like these"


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
    taps: list[int] = field(default_factory=list)
    layout: str | None = None
    layout_source: str | None = None
    draft_tokens: int | None = None
    num_prompts: int | None = None
    accept_length: float | None = None
    held_out_accept_length: float | None = None  # as its trainer recorded it for this model
    narrow: bool = False  # it belongs to this model, and knows little of the built-in prompts' kind of text
    trials: list[Trial] = field(default_factory=list)
    fault: str | None = None


def examine(
    loaded: Loaded, report: Callable[[float], None], prompts: Sequence[Prompt] = (), *, raw: bool = False
) -> Diagnosis:
    """`loaded` has one drafter, so its sizes and tensors have passed. `report` gets the share done."""
    target, layout, selected, (drafter,) = loaded.target, loaded.layout, loaded.selected, loaded.drafters
    assert selected is not None
    others = list(suspects(selected.features, layout.name, target.spec)) if selected.features and layout else []
    taps = [*drafter.taps, *(tap for other in others for tap in other.drafter.spec.taps)]
    probe = Probe(target, loaded.tokenizer, loaded.limits(), taps, _questions(prompts, raw), _REPLY_TOKENS)
    configured = probe.measure(drafter, loaded.draft_tokens)
    accept_length = configured.accept_length
    is_poor, held_out = accept_length < POOR_ACCEPT_LENGTH, _held_out(selected, target.spec.name)
    is_excusable = selected.may_be_narrow or bool(prompts)  # by the text
    knows_other_text = is_excusable and _falls_short(accept_length, held_out)
    least_gain = _LEAST_GAIN_IF_NARROW if knows_other_text and not prompts else LEAST_GAIN
    trials = []
    for number, other in enumerate(others):
        report(0.35 + 0.65 * number / len(others))
        found = probe.measure(other.drafter.load(target, loaded.draft_precision, other.layout), loaded.draft_tokens)
        outcome = compare(found, configured, least_gain)
        trials.append(Trial(other.setting, other.value, found.accept_length, *outcome, other.fix))
    if is_poor and is_excusable and held_out is None and selected.features:
        knows_other_text = probe.reads_features(drafter, loaded.draft_tokens, configured)
    report(1)

    fault = _wrong_setting(accept_length, trials)
    narrow = knows_other_text and not prompts and not fault
    if is_poor and not narrow and not fault:
        cause = _KNOWS_OTHER_TEXT if knows_other_text else _cause(selected, target.spec.name, held_out)
        fault = f"the accept length is only {accept_length:.2f}, and no single setting mends it; {cause}"
    return Diagnosis(
        model=target.spec.name,
        drafter=selected.name,
        method=selected.method,
        taps=list(drafter.taps),
        layout=layout.name if layout else None,
        layout_source=layout.source if layout else None,
        draft_tokens=loaded.draft_tokens,
        num_prompts=len(configured.counts),
        accept_length=accept_length,
        held_out_accept_length=held_out,
        narrow=narrow,
        trials=trials,
        fault=fault,
    )


def _questions(prompts: Sequence[Prompt], raw: bool) -> Questions:
    return (lambda engine: encode_prompts(engine, prompts, raw=raw)) if prompts else built_in()


def _held_out(selected: Selected, model: str) -> float | None:
    record = selected.features.config.record if selected.features else None
    return record.held_out_accept_length if record and record.names(model) else None


def _falls_short(accept_length: float, held_out: float | None) -> bool:
    """Of what the drafter has shown on this model."""
    if held_out is None or held_out < POOR_ACCEPT_LENGTH:
        return False
    return accept_length < max(POOR_ACCEPT_LENGTH, 1 + _NARROW_SHARE * (held_out - 1))


def _cause(selected: Selected, model: str, held_out: float | None) -> str:
    if held_out is not None and held_out < POOR_ACCEPT_LENGTH:
        return "the drafter did no better when its training ended, so resume that with more --minutes"
    if selected.method == "mtp":
        return "a fine-tune may have left the MTP head behind, so `foredraft train` a drafter"
    if selected.method in ("table", "ngram"):
        return "these replies repeat too little for a lookup, so `foredraft train` a drafter"
    if selected.features and (record := selected.features.config.record).names_another(model):
        return f"{record.advice}, or `foredraft train` a drafter for this model"
    return "the drafter was probably made for another model, so use this model's own, or `foredraft train` one"


def _wrong_setting(accept_length: float, trials: Sequence[Trial]) -> str | None:
    best = max((trial for trial in trials if trial.clearly_better), key=lambda trial: trial.gain, default=None)
    if best is None:
        return None
    return (
        f"wrong {best.setting}: with {best.value}, the accept length goes from {accept_length:.2f} to "
        f"{best.accept_length:.2f}; {best.fix}"
    )
