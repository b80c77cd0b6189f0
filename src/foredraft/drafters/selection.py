"""From the `--drafter` option to a recognised checkpoint that fits the target."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.config import EngineConfig
from foredraft.drafters.dflash.drafter import DFlashDrafter
from foredraft.drafters.dflash.spec import ARCHITECTURE, DFlashSpec
from foredraft.drafters.protocol import Drafter
from foredraft.errors import CheckpointError, DrafterMismatchError, OptionError
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.spec import TargetSpec
from foredraft.models.target import Target

_log = logging.getLogger(__name__)

BUNDLED_FOLDER = Path(__file__).parent / "bundled" / "smollm2-360m-instruct"

AUTO_DRAFT_TOKENS = 3
"""On a CPU each verified row has a price. docs/performance.md shows what longer chains earn."""

_OTHER_METHODS = {
    "DFlash2DraftModel": "DFlash2",
    "Qwen3DSparkModel": "DSpark",
    "DSparkDraftModel": "DSpark",
    "LlamaForCausalLMEagle3": "EAGLE-3",
    "Qwen3Eagle3Model": "EAGLE-3",
}


@dataclass(frozen=True)
class SelectedDrafter:
    """Known from configs alone, so that a misfit is refused before any weights are downloaded."""

    name: str
    checkpoint: Checkpoint
    spec: DFlashSpec
    draft_tokens: int

    def load(self, target: Target, precision: str) -> Drafter:
        return DFlashDrafter(self.checkpoint, self.spec, target, precision)


def select_drafter(config: EngineConfig, target: TargetSpec) -> SelectedDrafter | None:
    name, needless = config.drafter_name, " and ".join(config.drafting_options)
    if name == "none":
        if needless:
            raise OptionError(f"{needless} cannot be used with --drafter none; name a drafter")
        return None
    bundled = name in ("auto", "bundled")
    checkpoint = Checkpoint(BUNDLED_FOLDER if bundled else name)
    label = "bundled" if bundled else checkpoint.name
    _require_dflash(label, checkpoint.config)
    try:
        spec = DFlashSpec.read(label, checkpoint.config, target, config.draft_rope)
    except DrafterMismatchError as error:
        if name != "auto":
            raise
        if needless:
            raise DrafterMismatchError(
                f"{needless} cannot be used: no bundled drafter fits {target.name}; name one with --drafter"
            ) from error
        _log.warning("no bundled drafter fits %s, so decoding is plain; `foredraft train` makes one", target.name)
        return None
    draft_tokens = min(AUTO_DRAFT_TOKENS, spec.trained_tokens) if config.draft_tokens == "auto" else config.draft_tokens
    if draft_tokens >= config.max_num_batched_tokens:
        raise OptionError(
            f"a draft of {draft_tokens} needs passes of {draft_tokens + 1} rows, but --max-num-batched-tokens is "
            f"{config.max_num_batched_tokens}; raise it, lower --draft-tokens, or use --drafter none"
        )
    if draft_tokens > spec.trained_tokens:
        _log.warning("the drafter was trained for %d tokens; later ones will seldom be accepted", spec.trained_tokens)
    return SelectedDrafter(label, checkpoint, spec, draft_tokens)


def _require_dflash(name: str, config: Mapping[str, Any]) -> None:
    declared = config.get("architectures")
    architecture = str(declared[0]) if isinstance(declared, list) and declared else "unnamed"
    nested = config.get("dflash_config")
    if "speculators_model_type" in config:
        method = "speculators-format"
    elif "markov_rank" in config or (isinstance(nested, dict) and "markov_rank" in nested):
        method = "DSpark"
    elif architecture in _OTHER_METHODS:
        method = _OTHER_METHODS[architecture]
    elif architecture == ARCHITECTURE:
        return
    elif "draft_vocab_size" in config and config.get("num_hidden_layers") == 1:
        method = "EAGLE-3"
    else:
        raise CheckpointError(f"{name} is not a drafter: its architecture is {architecture}, not {ARCHITECTURE}")
    raise CheckpointError(f"{name}: {method} drafters are not supported yet; use a DFlash drafter in z-lab format")
