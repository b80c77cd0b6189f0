import gguf
import pytest
import torch

from foredraft.ops import grids, rounding
from foredraft.ops.formats import COMMON_FORMATS, Format
from foredraft.ops.weight import Axis, Split, Weight
from tests.ops.weights import weight_in


def restored(matrix, format):
    return Weight.of(matrix).to(format).floats()


ROUNDED_BLOCKS = [format for format in Format if format.is_roundable and format.in_blocks]


def test_int8_errs_no_more_than_q8_0():
    matrix = torch.randn(300, 960, generator=torch.Generator().manual_seed(0))
    q8_0 = Weight.of_gguf("Q8_0", torch.from_numpy(gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType.Q8_0)))
    assert (restored(matrix, Format.INT8) - matrix).std() < 1.02 * (q8_0.floats() - matrix).std()


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("format", ROUNDED_BLOCKS, ids=str)
def test_the_error_is_no_more_than_llama_cpps(monkeypatch, format, is_native):
    """The figures are those of llama.cpp f5e6915 on this matrix, without an importance matrix."""
    theirs = {Format.Q4_K: 0.07151, Format.Q5_K: 0.03608, Format.Q6_K: 0.01773, Format.Q5_0: 0.04269}[format]
    if not is_native:
        monkeypatch.setattr(rounding, "best_grids", grids.torch_grids)
    matrix = 0.02 * torch.randn(128, 1024, generator=torch.Generator().manual_seed(0))
    assert (restored(matrix, format) - matrix).std() / matrix.std() < 1.005 * theirs


@pytest.mark.parametrize(("bits", "size", "has_minimum"), [(4, 32, True), (6, 16, False)])
def test_the_native_search_finds_its_twins_grids(bits, size, has_minimum):
    groups = torch.randn(403, size, generator=torch.Generator().manual_seed(0))
    groups[:4] = torch.tensor([0.0, 1.0, -1.0, 0.0])[:, None]
    groups[3, 5] = 7
    groups[4:40].abs_()
    native, twin = (search(groups, bits, has_minimum=has_minimum) for search in (grids.best_grids, grids.torch_grids))
    assert torch.isclose(native, twin, rtol=1e-3, atol=1e-5).all(0).float().mean() > 0.97  # near ties go either way


@pytest.mark.parametrize("format", [Format.INT8, *ROUNDED_BLOCKS], ids=str)
def test_rows_are_independent_and_of_the_stated_size(format):
    sizes = [0, 1e-20, 1, 1e20, 1] if format is Format.INT8 else [0, 1e-3, 1, 1e4, 1]  # the others' scales are fp16
    matrix = torch.randn(3, 5, 256) * torch.tensor(sizes)[:, None]
    matrix[:, 4] = torch.tensor([0.5, -0.5, 0])[:, None] + (torch.arange(256) == 9)
    stored = Weight.of(matrix).to(format).stored()
    assert stored.nbytes == matrix.numel() * format.bytes_per_weight
    assert torch.equal(stored[1, 2:], Weight.of(matrix[1, 2:]).to(format).stored())
    assert torch.equal(Weight.from_stored(format, stored).floats(), restored(matrix, format))
    assert ((restored(matrix, format) - matrix).abs() <= 0.13 * matrix.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("format", [Format.INT8, *ROUNDED_BLOCKS], ids=str)
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_rounding_hides_no_damage(format, damage):
    matrix = torch.randn(2, 256)
    matrix[0, 77] = damage
    assert restored(matrix, format).isfinite().all(1).tolist() == [False, True]


def test_mxfp4_stands_for_the_numbers_of_its_specification():
    """A code is a sign, two bits of exponent and one of mantissa. A byte's low half comes first."""

    def number(code):
        exponent, mantissa = code >> 1 & 3, code & 1
        return (-1) ** (code >> 3) * ((1 + mantissa / 2) * 2 ** (exponent - 1) if exponent else mantissa / 2)

    exponents = [0, 1, 100, 126, 127, 128, 140, 250] * 2
    expected = [
        number(code) * 2.0 ** (exponents[byte // 16] - 127) for byte in range(256) for code in (byte & 15, byte >> 4)
    ]
    weight = Weight.of_mxfp4(torch.arange(256).byte().view(2, 8, 16), torch.tensor(exponents).byte().view(2, 8))
    assert (weight.shape, weight.floats().flatten().tolist()) == ((2, 256), expected)


@pytest.mark.parametrize("format", [format for format in Format if not format.in_blocks], ids=str)
def test_a_part_of_a_weight_has_that_part_of_its_numbers(format):
    weight = weight_in(format, torch.randn(2, 6, 192))
    numbers = weight.floats()
    assert torch.equal(
        Weight.joined([weight.rows(slice(1, None, 2)), weight.rows([0])])[1].floats(), numbers[1, [1, 3, 5, 0]]
    )
    for part, between_groups in [(slice(64, 128), True), (slice(128, None), True), (slice(5, 70), False)]:
        cut = weight.columns(part)
        assert cut.format is (format if between_groups or not format.is_quantised else Format.FP32)
        assert torch.equal(cut.floats(), numbers[..., part])


def test_a_weight_keeps_its_split_and_widens_only_where_it_must():
    split = Split(Axis.ROWS, 4)
    weight = Weight.of(torch.randn(8, 40).half(), split)
    assert weight.to(Format.Q4_K).rows([1]).columns(slice(32, 40)).split == split
    assert weight.within(list(Format)) is weight
    assert torch.equal(weight.within(COMMON_FORMATS).values, weight.values.float())


@pytest.mark.parametrize(
    "make",
    [
        lambda mxfp4: Weight.of(mxfp4.values),
        lambda mxfp4: Weight(Format.INT8, 64, mxfp4.values, mxfp4.scales),
        lambda mxfp4: Weight(Format.MXFP4, 96, mxfp4.values, mxfp4.scales),
        lambda mxfp4: Weight(Format.MXFP4, 64, mxfp4.values),
        lambda mxfp4: Weight(Format.MXFP4, 64, mxfp4.values, mxfp4.scales[1:]),
        lambda mxfp4: Weight(Format.Q4_0, 64, mxfp4.values),
        lambda mxfp4: Weight.joined([mxfp4, mxfp4.to(Format.Q5_0)]),
    ],
)
def test_no_format_is_guessed_and_a_wrong_one_is_refused(make):
    mxfp4 = weight_in(Format.MXFP4, torch.ones(3, 64))
    with pytest.raises(ValueError, match=r"format|mxfp4|int8|Q4_0"):
        make(mxfp4)
