"""The fused pairwise interaction, against plain torch and finite differences."""

import pytest
import torch

from embedline.models.kernels import interaction
from embedline.models.networks import _DotInteraction


@pytest.mark.parametrize(
    ("rows", "vectors", "dim"), [(0, 3, 4), (1, 2, 1), (5, 4, 3), (700, 27, 64)]
)
def test_equals_plain_torch(rows, vectors, dim):
    module, generator = _DotInteraction(vectors, dim), torch.Generator().manual_seed(0)
    joined = torch.randn(rows, vectors * dim, generator=generator, requires_grad=True)
    grad = torch.randn(module.width, rows, generator=generator).T
    fused, plain = module(joined), interaction.plain(joined, module.pairs, vectors, dim)
    assert "Fused" in type(fused.grad_fn).__name__
    torch.testing.assert_close(
        [fused, torch.autograd.grad(fused, joined, grad)],
        [plain, torch.autograd.grad(plain, joined, grad)],
        rtol=1e-5,
        atol=1e-4,
    )


def test_finite_differences_to_the_second_order():
    joined = torch.randn(3, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    arguments = joined.requires_grad_(), 4, 3
    assert torch.autograd.gradcheck(interaction.Fused.apply, arguments)
    assert torch.autograd.gradgradcheck(interaction.Fused.apply, arguments)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_transforms_and_autocast_get_plain_torch():
    module, joined = _DotInteraction(3, 2), torch.randn(4, 6)
    expected = module(joined)
    for other in (torch.fx.symbolic_trace(module), torch.jit.script(module)):
        torch.testing.assert_close(other(joined), expected)
    torch.testing.assert_close(torch.func.vmap(module)(joined[None])[0], expected)
    with torch.autocast("cpu"):
        assert not interaction.can_fuse(joined)
