"""A model's GGUF gives the logits of transformers."""

import pytest
import torch

from tests.support.gguf_models import MODELS, converted
from tests.support.gguf_targets import TOKENS, logits_of


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_are_those_of_transformers(tmp_path, name):
    model = MODELS[name]()
    path = converted(model).write(tmp_path / "model.gguf")
    expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0]
    torch.testing.assert_close(logits_of(path), expected, rtol=0, atol=3e-4)
