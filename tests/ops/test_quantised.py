import pytest
import torch

from foredraft.ops import quantised


def restored(matrix, dtype):
    return quantised.converted(quantised.converted(matrix, dtype), torch.float32)


def ggml_rounding(matrix, dtype):
    """Q8_0 and Q4_0, as llama.cpp's documentation defines them."""
    groups = matrix.view(-1, 32)
    extreme = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scale = extreme.abs() / 127 if dtype == torch.int8 else extreme / -8
    steps = (groups / scale).round().clamp(max=127 if dtype == torch.int8 else 7)
    return (steps * scale.half()).view_as(matrix)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4])
def test_the_error_is_no_more_than_llama_cpps(dtype):
    matrix = torch.randn(300, 960, generator=torch.Generator().manual_seed(0))
    assert (restored(matrix, dtype) - matrix).std() < 1.02 * (ggml_rounding(matrix, dtype) - matrix).std()


def test_int4_does_not_clip_a_groups_largest_weight():
    groups = torch.randn(200, 32, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    assert torch.equal(restored(groups, torch.int4).abs().amax(1), groups.abs().amax(1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4])
def test_rows_are_independent_and_of_the_stated_size(dtype):
    matrix = torch.randn(3, 5, 64) * torch.tensor([0, 1e-20, 1, 1e20, 1])[:, None]
    stored = quantised.converted(matrix, dtype)
    assert stored.nbytes == matrix.numel() * quantised.bytes_per_weight(dtype)
    assert torch.equal(stored[1, 2:], quantised.converted(matrix[1, 2:], dtype))
    assert ((restored(matrix, dtype) - matrix).abs() <= 0.26 * matrix.abs().amax(-1, keepdim=True)).all()
