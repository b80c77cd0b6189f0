"""A trained drafter as a folder that other engines can read too."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from foredraft.adapt.descent.parameters import MASK, Parameters
from foredraft.adapt.pieces import finished
from foredraft.adapt.saving import save_drafter
from foredraft.core.files import replacing
from foredraft.drafters.dflash.drafter import MASK_FILE
from foredraft.drafters.vocabulary import TOKEN_OFFSETS
from foredraft.ops.formats import Format
from foredraft.target.spec import HEAD

_METHOD_NAMES = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}


def write_drafter(out: Path, parameters: Parameters, config: Mapping[str, Any], format: Format) -> None:
    start = parameters.start
    spec = parameters.spec
    weights = parameters.checkpoint()
    tables = {}
    portable = not format.is_quantised
    if spec.draft_vocab_size < spec.vocab_size or not torch.equal(start.token_ids, start.token_ids.sort().values):
        tables[TOKEN_OFFSETS] = start.token_ids - torch.arange(len(start.token_ids))
        if portable:  # other engines do not pick the rows from the target's head themselves
            tables["t2d"] = parameters.draft_places >= 0
            weights.setdefault(HEAD, parameters.head.rows(start.token_ids).cpu())
    if MASK in start.bases:
        with replacing(out / MASK_FILE) as temporary:
            torch.save({"mask_token_id": spec.mask_token, "embedding": start.bases[MASK][0]}, temporary)
    finished(save_drafter(out, weights | tables, config, format))


def write_card(
    out: Path, method: str, config: Mapping[str, Any], format: Format, command: str, results: list[str]
) -> None:
    target = config["foredraft"].get("target")
    keys = config.get("dflash_config", config)
    taps = {key: keys[key] for key in ("target_layer_ids", "aux_hidden_state_layer_ids") if key in keys}
    facts = {"is_neox_style": True, **taps, "sample_from_anchor": keys["sample_from_anchor"]}
    facts |= {"block_size": keys["block_size"], "draft_vocab_size": keys["draft_vocab_size"]}
    lines = [
        "---",
        *[f"base_model: {json.dumps(target)}"] * (target is not None),
        f"tags: [speculative-decoding, {method}]",
        "---",
        f"# A {_METHOD_NAMES[method]} drafter",
        "",
        "It guesses the next tokens of its base model, which verifies them, so the output stays the base model's own.",
        *["Its weights are stored as int8, which only Foredraft reads."] * format.is_quantised,
        f"It is in the {'speculators' if 'speculators_config' in config else 'z-lab'} format, and was made with:",
        "",
        *(f"    {line}" for line in command.splitlines()),
        "",
        *(f"- {result}" for result in results),
        "",
        "An engine that serves it must follow these keys of `config.json`:",
        "",
        *(f"- `{key}`: `{json.dumps(value)}`" for key, value in facts.items()),
    ]
    with replacing(out / "README.md") as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
