"""Heavy modules are imported where they are used: xdist's controller loads this file before it starts any worker."""

import gc
import io
import os
import shutil
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

os.environ["FOREDRAFT_DEVICE"] = "cpu"  # only the tests of the GPU path take a GPU
os.environ["FOREDRAFT_IDLE_LEARNING"] = "0"  # and only those of idle work fit a drafter in the background

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slowest cases, and run others at full size")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # the controller collects nothing
        return (yield)
    # The imports make a million objects that never die, and each full collection of garbage would visit them all.
    gc.disable()
    try:
        import torch

        os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"  # read when Triton is imported
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if item.get_closest_marker("real_model") or item.get_closest_marker("thorough"):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("--thorough"):
        pytest.skip("it runs with --thorough")


@pytest.fixture(scope="session")
def thorough(pytestconfig):
    return pytestconfig.getoption("--thorough")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREDRAFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def forgotten_drafters(own_cache):
    """Tests share their models. `--drafter auto` and the planner would find what an earlier one has learned."""
    folders = [os.path.join(os.environ["FOREDRAFT_CACHE"], kind) for kind in ("drafters", "plans")]
    yield
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random Llama."""
    from tests.support import tiny

    return tiny.save_target(tmp_path_factory.mktemp("llama"), tiny.target())


@pytest.fixture(scope="session")
def tiny_hybrid(tmp_path_factory):
    """The folder of a random Qwen3.5 with experts."""
    from tests.support import tiny

    return tiny.save_target(tmp_path_factory.mktemp("hybrid"), tiny.hybrid())


@pytest.fixture(scope="session")
def tiny_drafter(tmp_path_factory):
    """The folder of a random DFlash drafter that fits `tiny_llama`."""
    from tests.support import tiny

    return tiny.save_drafter(tmp_path_factory.mktemp("drafter"), tiny.drafter())


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """A `--drafter` value for `tiny_llama`, by method."""
    from tests.support import families

    return families.save_family(tmp_path_factory.mktemp("family"))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def foredraft(capsys, monkeypatch):
    from foredraft.cli import run

    def call(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), encoding="utf-8"))
        capsys.readouterr()
        return Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return call


@pytest.fixture
def pair(tiny_llama, tiny_drafter):
    return ["--model", tiny_llama, "--drafter", tiny_drafter]
