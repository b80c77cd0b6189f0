"""The trainer's product in 16-bit integers, against the exact one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.ops.cpu import CpuOps, supported_instruction_sets

pytestmark = pytest.mark.parametrize("isa", supported_instruction_sets())
sizes = st.integers(1, 150)
layouts = st.sampled_from(
    [torch.clone, lambda matrix: matrix.T.contiguous().T, lambda matrix: torch.stack([matrix] * 2, dim=-1)[..., 0]]
)


def relative_errors(product, left, right):
    lengths = left.double().norm(dim=1)[:, None] * right.double().norm(dim=0)
    return (product - left.double() @ right.double()).abs() / lengths


@settings(max_examples=40)
@given(sizes, st.integers(1, 300), sizes, layouts, layouts)
def test_an_error_is_small_beside_its_own_row_and_column(isa, rows, depth, width, left_layout, right_layout):
    torch.manual_seed(0)
    left = torch.randn(rows, depth) * torch.logspace(-8, 8, rows)[:, None]
    right = torch.randn(depth, width) * torch.logspace(8, -8, width)
    product = CpuOps(3, isa).rounded_matmul(left_layout(left), right_layout(right))
    assert relative_errors(product, left, right).max() < 8e-5


@pytest.mark.parametrize("line", [torch.ones(20_000), -torch.ones(20_000), torch.eye(40)[8]])
def test_a_line_times_itself_does_not_overflow(isa, line):
    product = CpuOps(1, isa).rounded_matmul(line[None], line[:, None])
    assert float(product) == pytest.approx(float(line @ line), rel=0.005)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_line_of_zeros_gives_zeros_and_one_that_is_not_finite_spoils_only_its_own(isa, transposed):
    torch.manual_seed(0)
    left, right = torch.randn(5, 30), torch.randn(30, 7)
    left[0], left[1, 3], left[2, 29] = 0, torch.nan, -torch.inf
    product = CpuOps(1, isa).rounded_matmul(left.T.contiguous().T if transposed else left, right)
    assert not product[0].any()
    assert not product[1:3].isfinite().any()
    assert relative_errors(product[3:], left[3:], right).max() < 8e-5


def test_threads_that_share_the_blocks_give_the_bits_of_one(isa):
    torch.manual_seed(0)
    left, right = torch.randn(500, 200), torch.randn(200, 500)
    assert torch.equal(CpuOps(1, isa).rounded_matmul(left, right), CpuOps(3, isa).rounded_matmul(left, right))
