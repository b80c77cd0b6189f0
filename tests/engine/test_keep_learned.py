import pytest

from foredraft.core.config import EngineConfig
from foredraft.core.errors import OptionError
from foredraft.engine.loading import load


@pytest.mark.parametrize("obstacle", [{"idle_learning": False}, {"verify": "rejection"}, {"prefix_cache_bytes": 0}])
def test_it_is_refused_where_nothing_is_learned_while_idle(tiny_llama, tiny_drafter, obstacle):
    options = {"draft_tokens": 3, "threads": 1, "idle_learning": True, "keep_learned": True}
    load(EngineConfig(tiny_llama, tiny_drafter, **options))
    with pytest.raises(OptionError, match="needs a drafter that learns"):
        load(EngineConfig(tiny_llama, tiny_drafter, **options | obstacle))
