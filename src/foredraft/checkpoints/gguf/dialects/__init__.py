"""A dialect for each value of `general.architecture`. Every file here lists its own as DIALECTS."""

import importlib
import pkgutil

from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.dialect import Dialect
from foredraft.core.errors import CheckpointError


def dialects() -> dict[str, type[Dialect]]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {name: dialect for module in modules for name, dialect in module.DIALECTS.items()}


def dialect_of(container: Container) -> Dialect:
    known = dialects()
    if container.architecture == "clip":
        raise CheckpointError(f"{container.path} is a model's vision part (mmproj); name the model beside it")
    if container.metadata.optional("general.type", str) == "adapter":
        raise CheckpointError(f"{container.path} is an adapter, and no whole model; pass it as --lora, beside its base")
    if container.architecture not in known:
        raise CheckpointError(
            f"{container.path} has the architecture {container.architecture[:80]!r}, which is not supported; "
            f"use one of {', '.join(sorted(known))}"
        )
    return known[container.architecture](container)
