"""A run's start from the bundled drafter: as it is for its own target, and fitted to any other."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.adapt.fitting import fit, fitted_config
from foredraft.adapt.pieces import finished
from foredraft.adapt.reading import Reading
from foredraft.adapt.samples import Sample
from foredraft.adapt.source import is_source
from foredraft.checkpoints.lora.opening import open_target
from foredraft.core.errors import DrafterMismatchError
from foredraft.drafters.dspark import DSparkSpec
from foredraft.drafters.fingerprint import Fingerprint
from foredraft.drafters.selection import Selected, select_drafters
from foredraft.engine.loading import Loaded
from foredraft.train.ancestor import Ancestor
from foredraft.train.design import Design
from foredraft.train.turns import Report

_LEAST_PASSAGES = 2


def bundled_as_it_is(loaded: Loaded) -> list[Selected]:
    """Empty if it must be fitted."""
    config = replace(loaded.config, drafter="bundled")
    try:
        selection = select_drafters(config, open_target(config), loaded.target.spec)
    except DrafterMismatchError:
        return []
    is_sure = not selection[0].is_in_doubt(loaded.target.spec.name)
    return selection if is_sure or is_source(Fingerprint.of(loaded.target, loaded.tokenizer)) else []


def fitted_design(loaded: Loaded) -> Design:
    config = fitted_config(loaded)
    return Design.of(config, DSparkSpec.read(config, loaded.target.spec), loaded.target.spec)


def read(reading: Reading, rows_at_once: int, seconds: float, work: float, report: Report) -> None:
    """As many passages as those seconds allow, over all resumptions."""
    for _ in reading.read(rows_at_once):
        if reading.seconds >= seconds and reading.num_read >= _LEAST_PASSAGES:
            break
        report(min(1, reading.seconds / work), f"Reading passages to fit on: {reading.num_read}")
    reading.save()


def fitted_ancestor(loaded: Loaded, design: Design, reading: Reading, replies: Sequence[Sample]) -> Ancestor:
    spec = design.spec(loaded.target.spec)
    assert isinstance(spec, DSparkSpec)
    fitted = finished(fit(loaded, spec, reading, replies))
    return Ancestor(design, fitted.tensors, fitted.token_ids)
