"""The checks that every architecture must pass, on a tiny model of transformers' with all parameters random."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.lora.opening import open_target
from foredraft.core.batch import Draft
from foredraft.core.config import EngineConfig
from foredraft.ops.cpu import CpuOps
from foredraft.ranks.group import Group
from foredraft.target.decoder import Target
from foredraft.target.spec import TargetSpec
from foredraft.vision.tower import tower_shapes
from tests.support import tiny
from tests.support.engines import (
    REAL_CONFIGS,
    OracleDrafter,
    complete,
    engine_with,
    greedy,
    loaded_target,
    logits_in_chunks,
    on_the_second_branch,
    wrong_at,
)

TOKENS = tiny.random_tokens(90, seed=0)  # they fill several pages, so keep a test's window well below that


def check_all(folder, reference, tolerance=1e-4):
    """Saves the model in the folder."""
    tiny.save_target(folder, reference)
    check_logits(folder, reference, tolerance)
    check_bit_identity(folder)
    check_drafting(folder)
    check_ranks(folder)


@torch.no_grad()
def check_logits(folder, reference, tolerance=1e-4, backends=("cpu", "torch")):
    expected = reference(torch.tensor([TOKENS]), output_hidden_states=True, use_cache=False)
    taps = [2, 0, len(expected.hidden_states) - 1]
    expected_features = torch.cat([expected.hidden_states[tap][0] for tap in taps], dim=1)
    for backend in backends:
        logits, features = logits_in_chunks(loaded_target(folder, backend=backend).target, TOKENS, 37, taps)
        torch.testing.assert_close(logits.cpu(), expected.logits[0], rtol=0, atol=tolerance)
        torch.testing.assert_close(features.cpu(), expected_features, rtol=1e-4, atol=1e-3)


def check_bit_identity(folder, **options):
    target = loaded_target(folder, backend="cpu", **options).target
    expected, _ = logits_in_chunks(target, TOKENS, len(TOKENS))
    for chunk in (1, 7):
        assert torch.equal(logits_in_chunks(target, TOKENS, chunk)[0], expected)


def check_drafting(folder, **options):
    """Right, partly wrong and branching drafts, and a prefix that was cached, all give the plain reply."""
    loaded = loaded_target(folder, backend="cpu", **options)
    prompts = [TOKENS[:70], TOKENS[70:]]
    params = greedy(16, ignore_eos=True)
    plain = [each.token_ids for each in complete(engine_with(loaded), prompts, params)]
    sequences = [prompt + reply for prompt, reply in zip(prompts, plain, strict=True)]
    for shape in (Draft.chain, wrong_at(2), on_the_second_branch):
        drafted = complete(engine_with(loaded, OracleDrafter(sequences, shape), 5), prompts, params)
        assert [each.token_ids for each in drafted] == plain
        assert all(each.steps < 10 for each in drafted)
    engine = engine_with(loaded, prefix_cache_bytes=1 << 24)
    _, again = (complete(engine, prompts[:1], params)[0] for _ in range(2))
    assert again.token_ids == plain[0]
    assert again.cached_tokens > 0


def check_ranks(folder, size=2):
    """The ranks are threads, whose sums meet at a barrier."""
    checkpoint = open_target(EngineConfig(model=folder))
    spec = TargetSpec.read(checkpoint)
    spec.check_divisible(size)
    barrier = threading.Barrier(size, timeout=60)
    offered = [None] * size

    class InThreads(Group):
        def _gather(self, tensor):
            offered[self.rank] = tensor.clone()
            barrier.wait()
            gathered = [each.clone() for each in offered]
            barrier.wait()
            return gathered

    targets = [Target(CpuOps(1), checkpoint, spec, group=InThreads(rank, size)) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(lambda target: logits_in_chunks(target, TOKENS[:20], 7)[0], targets)
    assert all(torch.equal(first, other) for other in others)
    whole, _ = logits_in_chunks(loaded_target(folder, backend="cpu").target, TOKENS[:20], 20)
    torch.testing.assert_close(first, whole, rtol=0, atol=1e-4)


def our_shapes(name):
    """Of the tensors that a real config in `tests/data/configs` stands for."""
    spec = TargetSpec.read(Checkpoint(REAL_CONFIGS / name))
    return spec.tensor_shapes(own_head=True) | (tower_shapes(name, spec.vision) if spec.vision else {})


def transformers_shapes(name):
    config = transformers.AutoConfig.from_pretrained(REAL_CONFIGS / name)
    with torch.device("meta"):
        reference = getattr(transformers, config.architectures[0])(config)
    return {key: tuple(tensor.shape) for key, tensor in reference.state_dict().items()}
