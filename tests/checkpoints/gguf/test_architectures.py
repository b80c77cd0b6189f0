"""A model's GGUF gives the logits of transformers."""

import pytest
import torch

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.ops.cpu import CpuOps
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec
from tests.support import tiny
from tests.support.engines import logits_in_chunks
from tests.support.gguf_models import converted

TOKENS = tiny.random_tokens(50, seed=0)


def logits_of(path):
    checkpoint = Checkpoint(path)
    return logits_in_chunks(Target(CpuOps(1), checkpoint, TargetSpec.read(checkpoint)), TOKENS, 37)[0]


@pytest.mark.parametrize(("model_type", "fields"), [("llama", {}), ("smollm3", {"pad_token_id": None})])
@torch.no_grad()
def test_logits_are_those_of_transformers(tmp_path, model_type, fields):
    model = tiny.target(model_type, **fields)
    path = converted(model).write(tmp_path / "model.gguf", tensors_per_part=20)
    torch.testing.assert_close(logits_of(path), model(torch.tensor([TOKENS])).logits[0], rtol=0, atol=1e-4)
