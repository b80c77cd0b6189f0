import pytest

from tests.support import tiny
from tests.support.gguf_files import ROUND_SIZES
from tests.support.gguf_models import converted


@pytest.fixture(scope="session")
def llama():
    """The contents of a small file."""
    return converted(tiny.target(**ROUND_SIZES, num_hidden_layers=2))
