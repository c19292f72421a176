import weakref

import pytest
import torch
from torch.autograd import forward_ad

from embedline.models.compat import autograd


@pytest.mark.parametrize("retain", [False, True])
def test_the_state_of_a_backward_pass(retain):
    seen, leaf = [], torch.ones((), requires_grad=True)
    for _ in range(2):
        parts = leaf * 2, leaf * 3
        for part in parts:
            part.register_hook(
                lambda grad: seen.append((autograd.current_backward_id(), autograd.keeps_graph()))
            )
        sum(parts).backward(retain_graph=retain)
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert {keeps for _, keeps in seen} == {retain}


@pytest.mark.parametrize("retain", [False, True])
def test_saved_tensors_go_early_unless_the_graph_is_kept(retain):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            ctx.save_for_backward(saved := torch.ones(1))
            ctx.saved = weakref.ref(saved)
            return values.clone()

        @staticmethod
        def backward(ctx, grad):
            autograd.release_saved_tensors(ctx)
            assert (ctx.saved() is not None) == retain
            return grad

    Saving.apply(torch.ones((), requires_grad=True)).backward(retain_graph=retain)


def test_transforms_are_noticed():
    seen = [autograd.is_transforming()]
    torch.vmap(lambda row: seen.append(autograd.is_transforming()) or row)(torch.ones(2))
    with forward_ad.dual_level():
        seen.append(autograd.is_transforming())
    assert seen == [False, True, True]
