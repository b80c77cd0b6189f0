import pytest
import torch

from foredraft.adapt.pieces import finished
from foredraft.adapt.ridge import ridge
from foredraft.ops import create_ops


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("num_rows", "width"), [(2100, 300), (50, 512), (9, 5)])
def test_it_solves_the_normal_equations(num_rows, width):
    inputs, outputs = random(num_rows, width) + 1, random(num_rows, 7)
    gram = inputs.double().T @ inputs.double() + 20 * torch.eye(width)
    expected = torch.linalg.solve(gram, inputs.double().T @ outputs.double())
    found = finished(ridge(create_ops("auto", 1, 0, 1), inputs, outputs, 20))
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-2)


def test_a_prior_that_is_right_but_for_its_scale_needs_few_rows():
    inputs, weights = random(10, 40), random(40, 6)
    found = finished(ridge(create_ops("auto", 1, 0, 1), inputs, inputs @ weights, 5, prior=3 * weights))
    torch.testing.assert_close(found, weights, atol=1e-3, rtol=0)
