"""Targets that are loaded without their tokenizer, which keeps a test of many files quick."""

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.ops.cpu import CpuOps
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec
from tests.support import tiny
from tests.support.engines import logits_in_chunks

TOKENS = tiny.random_tokens(50, seed=0)


def target_of(name, precision="auto"):
    checkpoint = Checkpoint(name)
    return Target(CpuOps(1), checkpoint, TargetSpec.read(checkpoint), precision)


def logits_of(name, precision="auto"):
    return logits_in_chunks(target_of(name, precision), TOKENS, 37)[0]
