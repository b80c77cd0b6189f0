import pytest
import torch

from foredraft.ops.formats import COMMON_FORMATS, Format
from foredraft.ops.weight import Axis, Split, Weight
from tests.ops.weights import weight_in


def restored(matrix, format):
    return Weight.of(matrix).to(format).floats()


def ggml_rounding(matrix, format):
    """Q8_0 and Q4_0, as llama.cpp's documentation defines them."""
    groups = matrix.view(-1, 32)
    extreme = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scale = extreme.abs() / 127 if format == Format.INT8 else extreme / -8
    steps = (groups / scale).round().clamp(max=127 if format == Format.INT8 else 7)
    return (steps * scale.half()).view_as(matrix)


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
def test_the_error_is_no_more_than_llama_cpps(format):
    matrix = torch.randn(300, 960, generator=torch.Generator().manual_seed(0))
    assert (restored(matrix, format) - matrix).std() < 1.02 * (ggml_rounding(matrix, format) - matrix).std()


def test_int4_does_not_clip_a_groups_largest_weight():
    groups = torch.randn(200, 32, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    assert torch.equal(restored(groups, Format.INT4).abs().amax(1), groups.abs().amax(1))


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
def test_rows_are_independent_and_of_the_stated_size(format):
    matrix = torch.randn(3, 5, 64) * torch.tensor([0, 1e-20, 1, 1e20, 1])[:, None]
    stored = Weight.of(matrix).to(format).stored()
    assert stored.nbytes == matrix.numel() * format.bytes_per_weight
    assert torch.equal(stored[1, 2:], Weight.of(matrix[1, 2:]).to(format).stored())
    assert torch.equal(Weight.from_stored(format, stored).floats(), restored(matrix, format))
    assert ((restored(matrix, format) - matrix).abs() <= 0.26 * matrix.abs().amax(-1, keepdim=True)).all()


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
    assert weight.to(Format.INT4).rows([1]).columns(slice(32, 40)).split == split
    assert weight.within(list(Format)) is weight
    assert torch.equal(weight.within(COMMON_FORMATS).values, weight.values.float())


@pytest.mark.parametrize(
    "make",
    [
        lambda int4: Weight.of(int4.values),
        lambda int4: Weight(Format.INT8, 64, int4.values, int4.scales),
        lambda int4: Weight(Format.INT4, 96, int4.values, int4.scales),
        lambda int4: Weight(Format.INT4, 64, int4.values),
        lambda int4: Weight(Format.INT4, 64, int4.values, int4.scales[1:]),
        lambda int4: Weight.joined([int4, Weight(Format.MXFP4, 64, int4.values, int4.scales)]),
    ],
)
def test_no_format_is_guessed_and_a_wrong_one_is_refused(make):
    int4 = Weight.of(torch.ones(3, 64)).to(Format.INT4)
    with pytest.raises(ValueError, match=r"format|int4|int8"):
        make(int4)
