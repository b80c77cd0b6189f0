"""GGUF's blocks and AWQ's groups stand for the file's own numbers, however they are cut or widened."""

import gguf
import numpy as np
import pytest
import torch

from foredraft.ops import blocks
from foredraft.ops.formats import BLOCK_FORMATS, COMMON_FORMATS, GGUF_FORMATS, Format
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight
from tests.ops.weights import weight_in

TYPE_NAMES = [name for name, format in GGUF_FORMATS.items() if format.in_blocks]


def random_tensor(name):
    """Random blocks [2, 6, 768] whose numbers are finite, and those numbers as the `gguf` package reads them."""
    kind = gguf.GGMLQuantizationType[name]
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = 2 * 6 * 768 // size
    stored = np.random.default_rng(0).integers(256, size=(2 * count, num_bytes), dtype=np.uint8)
    stored[0] = 0
    with np.errstate(all="ignore"):
        finite = (np.abs(gguf.dequantize(stored, kind)) < 1e30).all(1)
    stored = stored[finite][:count].reshape(2, 6, -1)
    return torch.from_numpy(stored), torch.from_numpy(gguf.dequantize(stored, kind))


@pytest.mark.parametrize("name", TYPE_NAMES)
def test_a_gguf_tensor_has_the_numbers_that_the_gguf_package_reads(name):
    stored, expected = random_tensor(name)
    weight = Weight.of_gguf(name, stored)
    assert weight.values.data_ptr() == stored.data_ptr()
    assert torch.equal(weight.floats(), expected)
    assert torch.equal(weight[1].rows([4, 0]).floats(), expected[1, [4, 0]])
    for kept in (TorchOps().formats, COMMON_FORMATS):
        widened = weight.within(kept)
        assert widened.format is (weight.format.widened if weight.format.widened in kept else Format.FP32)
        assert torch.equal(widened.floats(), expected)


@pytest.mark.parametrize("name", TYPE_NAMES)
def test_a_cut_keeps_the_numbers_and_only_the_blocks_that_it_needs(name):
    stored, expected = random_tensor(name)
    weight = Weight.of_gguf(name, stored)
    for part, ordered in [(slice(256, 512), False), (slice(0, 320), False), (slice(384, 768), True)]:
        cut = weight.columns(part)
        assert (cut.format, cut.order is not None) == (weight.format, ordered and weight.format.group_size == 256)
        assert cut.stored_depth - cut.depth < weight.format.group_size
        assert torch.equal(cut.floats(), expected[..., part])
        assert torch.equal(cut.columns(slice(7, 100)).within(COMMON_FORMATS).floats(), expected[..., part][..., 7:100])


@pytest.mark.parametrize(
    ("name", "run", "format", "ordered"),
    [
        ("Q8_0", 64, Format.Q8_0, False),
        ("MXFP4", 64, Format.GGUF_MXFP4, False),
        ("MXFP4", 16, Format.FP32, False),
        ("Q4_K", 64, Format.Q4_K, True),
        ("Q2_K", 64, Format.Q2_K, True),
    ],
)
def test_permuted_columns_need_an_order_only_if_they_cut_blocks(name, run, format, ordered):
    stored, expected = random_tensor(name)
    sources = torch.arange(768).view(3, -1, run).transpose(0, 1).flatten()
    weight = Weight.of_gguf(name, stored).permuted(sources)
    assert (weight.format, weight.order is not None) == (format, ordered)
    assert torch.equal(weight.floats(), expected[..., sources])
    assert torch.equal(weight.columns(slice(384, None)).floats(), expected[..., sources[384:]])


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=str)
def test_packing_undoes_unpacking(format):
    weight = weight_in(format, torch.randn(3, 512))
    assert torch.equal(blocks.packed(format, weight.unpacked()), weight.values)
    assert int(weight.unpacked().codes.max()) < 2**format.bits


def random_groups(bits, size, depth, *, shuffled, dtype=torch.float16, seed=0):
    torch.manual_seed(seed)
    groups = (torch.randperm(depth) if shuffled else torch.arange(depth)) // size
    codes = torch.randint(2**bits, (5, depth), dtype=torch.uint8)
    zeros = torch.randint(2**bits, (5, -(-depth // size)))
    scales = torch.randn(zeros.shape).to(dtype)
    weight = Weight.of_groups(codes, scales, zeros, bits, groups if shuffled else size)
    return weight, scales.float()[:, groups] * (codes - zeros[:, groups])


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("bits", "size", "depth", "dtype", "format"),
    [
        (4, 32, 1024, torch.float16, Format.U4_G32),
        (4, 128, 1024, torch.bfloat16, Format.U4_G128),
        (8, 64, 960, torch.float32, Format.U8_G64),
        (4, 1024, 1024, torch.float16, Format.U4_G128),
        (8, 1000, 1000, torch.float16, Format.U8_G128),
    ],
)
def test_groups_are_kept_exactly_and_their_parts_stay_small(bits, size, depth, dtype, format, shuffled):
    weight, expected = random_groups(bits, size, depth, shuffled=shuffled, dtype=dtype)
    assert (weight.format, weight.order is not None) == (format, shuffled and size < depth)
    assert torch.equal(weight.floats(), expected)
    for part in (slice(0, 448), slice(448, None)):
        cut = weight.columns(part)
        assert torch.equal(cut.floats(), expected[:, part])
        assert shuffled or cut.order is None
        assert cut.values.nbytes <= 5 * (cut.depth + 32 * -(-depth // size)) * (bits / 8 + 5 / 32)


def test_matrices_in_different_orders_read_one_input():
    weights, numbers = zip(*(random_groups(4, 32, 128, shuffled=True, seed=seed) for seed in (0, 0, 1)), strict=True)
    assert [len(run) for run in Weight.runs(weights)] == [2, 1]
    with pytest.raises(ValueError, match="order"):
        Weight.joined(weights)
    inputs = torch.randint(-1, 2, (3, 100)).float()  # which rounding leaves as they are
    linear = TorchOps().pack([weight.columns(slice(28, None)) for weight in weights])
    torch.testing.assert_close(linear(inputs), inputs @ torch.cat(numbers)[:, 28:].T, atol=1e-3, rtol=1e-5)
