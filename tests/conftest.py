import pytest
from hypothesis import HealthCheck, settings

from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random Llama."""
    return tiny.save_target(tmp_path_factory.mktemp("llama"), tiny.target())


@pytest.fixture(scope="session")
def tiny_drafter(tmp_path_factory):
    """The folder of a random DFlash drafter that fits `tiny_llama`."""
    return tiny.save_drafter(tmp_path_factory.mktemp("drafter"), tiny.drafter())
