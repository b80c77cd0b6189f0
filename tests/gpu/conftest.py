"""Triton is imported only in the fixtures: pytest may load this file before the interpreter has been chosen."""

import pytest


@pytest.fixture
def gpu(monkeypatch):
    """A real GPU if there is one, for which it gives None. Otherwise one that is pretended."""
    from tests.support.gpu import HAS_GPU
    from tests.support.pretend_gpu import PretendGpu

    if HAS_GPU:
        monkeypatch.delenv("FOREDRAFT_DEVICE")
        yield None
    else:
        with PretendGpu() as pretended:
            pretended.install(monkeypatch)
            yield pretended


@pytest.fixture
def pretended(gpu):
    return gpu or pytest.skip("only a pretended GPU can be watched")


@pytest.fixture(scope="session")
def drafted_models(tiny_llama, tiny_hybrid, tiny_family, tmp_path_factory):
    """An engine's options, for each method and for targets with recurrent layers or experts."""
    from tests.support import mtp, tiny

    options = {method: {"model": tiny_llama, "drafter": folder} for method, folder in tiny_family.items()}
    for method in ("dflash", "dflash2", "dspark", "eagle3"):
        options[method]["draft_rope"] = "split-half"
    experts = tiny.save_target(tmp_path_factory.mktemp("experts"), tiny.target("qwen3_moe", **tiny.EXPERTS))
    return options | {
        "mtp": {"model": mtp.save_with_head(tmp_path_factory.mktemp("mtp")), "drafter": "mtp"},
        "hybrid": {"model": tiny_hybrid, "drafter": tiny_family["model"]},
        "experts": {"model": experts, "drafter": tiny_family["model"]},
    }
