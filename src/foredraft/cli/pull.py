import os

from foredraft.cli import terminal
from foredraft.cli.options import EngineOptions, ModelArgument

_TRIAL_IMAGE_SIZE = (64, 64)


def pull(options: EngineOptions, name: ModelArgument = None) -> None:
    """Fetch a model and its drafter, and prepare them, so that the next start is quick and needs no network."""
    config = options.with_model(name).config()
    with terminal.loading():
        import PIL.Image

        from foredraft.core.memory import format_bytes
        from foredraft.drafters.published import download_for
        from foredraft.engine.loading import load
        from foredraft.engine.opening import prepare_opening

        if config.drafter_names == ["auto"]:
            download_for(os.fspath(config.model))
        loaded = load(config)
        target = loaded.target
        if target.vision:  # otherwise the image processor's settings are fetched for the first image
            target.vision.lay_out(PIL.Image.new("RGB", _TRIAL_IMAGE_SIZE), "", None)
        prepare_opening(loaded.engine(), config)
    target.group.close()
    source = "come from the cache" if target.cached_as else "come from its own files"
    drafting = f", and drafts with {loaded.drafter_name}" if loaded.drafter_name else ""
    terminal.write(f"{config.model} is ready{drafting}. Its {format_bytes(target.weight_bytes)} of weights {source}.\n")
