"""The Triton product on block formats, which it must read exactly."""

import pytest
import torch

from foredraft.ops.formats import BLOCK_FORMATS, Format
from foredraft.ops.protocol import Expert, Routing
from foredraft.ops.reference import TorchOps
from foredraft.ops.weight import Weight
from tests.ops.test_blocks import random_groups, random_tensor
from tests.ops.weights import weight_in
from tests.support.gpu import kernels, on

pytestmark = pytest.mark.slow

_BETWEEN_THEM_EVERY_BRANCH = (Format.Q5_K, Format.Q6_K, Format.IQ4_XS, Format.U4_G64, Format.WIDE_MIN)


def assert_read_exactly(weights):
    """A row of the identity picks a column of weights, which the product rounds to bf16."""
    ops, numbers = kernels("cuda"), torch.cat([weight.floats() for weight in weights])
    picks = torch.eye(numbers.shape[1])[1::5]
    found = ops.pack(weights)(on(ops, picks)).cpu()
    torch.testing.assert_close(found, picks @ numbers.T, rtol=2**-7, atol=0)
    assert torch.equal(ops.pack(weights[:1]).rows([3, 0]).cpu(), numbers[[3, 0]])


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(each, marks=() if each in _BETWEEN_THEM_EVERY_BRANCH else pytest.mark.thorough)
        for each in BLOCK_FORMATS
    ],
    ids=str,
)
def test_each_format_is_read_exactly(format):
    assert_read_exactly([weight_in(format, torch.randn(7, 300))])


def test_a_rare_type_and_orders_of_columns_are_read_exactly():
    cut = Weight.of_gguf("Q3_K", random_tensor("Q3_K")[0])[0].columns(slice(200, 328))
    assert_read_exactly([cut, *(random_groups(4, 32, 128, shuffled=True, seed=seed)[0] for seed in (0, 1))])


@pytest.mark.parametrize("ordered", [False, True])
def test_experts_may_each_have_an_order_and_a_number_of_blocks(ordered):
    torch.manual_seed(0)

    def matrix(rows, depth, num_groups):
        if not ordered:
            return weight_in(Format.Q4_K, torch.randn(rows, depth) / 8)
        codes, scales = torch.randint(16, (rows, depth)).byte(), torch.rand(rows, num_groups) / 16
        return Weight.of_groups(codes, scales, torch.full(scales.shape, 8), 4, torch.randperm(depth) % num_groups)

    experts = [Expert(matrix(40, 64, count), matrix(40, 64, 2), matrix(64, 40, count)) for count in (2, 3, 4)]
    arguments = torch.zeros(5, 64), torch.randn(5, 64), torch.randn(5, 3)
    found, expected = (
        ops.pack_experts(experts.__getitem__, Routing(3, 2, True)).add_to(*(on(ops, each) for each in arguments)).cpu()
        for ops in (kernels("cuda"), TorchOps())
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.04 * expected.abs().max().item())
