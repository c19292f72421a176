"""The reuse of a step's large blocks."""

import weakref

import pytest
import torch

from embedline.common import buffers

SHAPE = (1024, 2048)


@pytest.fixture(autouse=True)
def no_spare_blocks():
    buffers.release_spare()


@pytest.mark.parametrize("keep", [lambda t: t[5], torch.detach, lambda t: t.numpy()[5]])
def test_a_block_returns_only_when_no_view_of_it_is_left(keep):
    first = buffers.empty(SHAPE).fill_(7)
    address, view = first.data_ptr(), keep(first)
    del first
    second = buffers.empty(SHAPE).fill_(1)
    assert (view == 7).all() and second.data_ptr() != address
    del view
    third = buffers.empty(SHAPE)
    assert third.data_ptr() == address and (third == 7).all()


def test_spare_blocks_are_few_and_fit():
    blocks = [buffers.empty((2 * SHAPE[0], SHAPE[1])) for _ in range(9)]
    addresses = {block.data_ptr() for block in blocks}
    del blocks
    assert len(buffers._spare) == 4
    smaller = buffers.empty(SHAPE)
    assert len(buffers._spare) == 4 and smaller.shape == SHAPE
    assert buffers.empty((2 * SHAPE[0] - 1, SHAPE[1])).data_ptr() in addresses


def test_a_retired_block_is_not_kept():
    kept, retired = buffers.empty(SHAPE), buffers.empty(SHAPE)
    address = kept.data_ptr()
    buffers.retire(retired)
    del kept, retired
    assert [block.ctypes.data for block in buffers._spare] == [address]


def test_a_late_finalizer_leaves_a_block_that_was_taken_over(monkeypatch):
    """The thread that drops the last other reference may run its finalizer at any later time."""
    late, finalize = [], weakref.finalize
    with monkeypatch.context() as patch:
        patch.setattr(weakref, "finalize", lambda values, *job: finalize(values, late.append, job))
        tensors = [buffers.empty(SHAPE)]
    assert buffers.take_over(tensors) == [True]
    ((give_back, address),) = late
    give_back(address)
    assert buffers.empty(SHAPE).data_ptr() != tensors[0].data_ptr()
