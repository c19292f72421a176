import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from embedline.common.compat import ddp
from tests.support import sharded


def _parameters_and_groups():
    model = DistributedDataParallel(nn.Linear(2, 1))
    wrappers = ddp.DdpWrappers(model)
    assert set(wrappers.parameters()) == set(model.parameters())
    assert set(wrappers.awaited_parameters()) == set(model.parameters())
    assert ddp.process_groups(model) == [dist.group.WORLD]
    Join([model])
    assert ddp.process_groups(model) == []
    tables = sharded.build(shardings=["data_parallel"] * 2)[0].module.first
    assert len(ddp.find_wrappers(tables)) == 1


def test_parameters_groups_and_hidden_wrappers(two_ranks):
    two_ranks.run(_parameters_and_groups)


def _gradients(static_graph):
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False), static_graph=static_graph)
    wrappers, found = ddp.DdpWrappers(model), []
    for _ in range(2):
        model.zero_grad()
        with wrappers.no_sync():
            model(torch.tensor([2.0 * dist.get_rank()])).backward()
        found.append(model.module.weight.grad.item())
    wrappers.average_gradients()
    return [*found, model.module.weight.grad.item()]


@pytest.mark.parametrize(("static_graph", "expected"), [(False, [2, 2, 1]), (True, [1, 2, 1])])
def test_only_a_static_graphs_first_backward_communicates(two_ranks, static_graph, expected):
    assert two_ranks.run(_gradients, static_graph)[1] == expected


class Numbered(nn.Module):
    """Each parameter's gradient is its number. Backward reaches them in the order 1, 0, 2."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(1) for _ in range(3))

    def forward(self, rows):
        return sum(self.weights[number] * number for number in (2, 0, 1))


def _bucket_orders():
    model = DistributedDataParallel(Numbered())
    wrappers, orders = ddp.DdpWrappers(model), []

    def record(state, bucket):
        orders.append(bucket.buffer().tolist())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, record)
    for step in range(6):
        if step == 2:
            wrappers.reset_buckets()
        wrappers.count_batch()
        model.zero_grad()
        model(torch.ones(1)).backward()
    return orders


def test_a_reset_puts_the_buckets_in_the_parameters_order_for_a_while(four_ranks):
    listed, learned = [0, 1, 2], [1, 0, 2]
    assert four_ranks.run(_bucket_orders)[0] == [listed, learned, listed, listed, listed, learned]


def _alone(options, has_hook):
    """Return whether each step has averaged, in turn with a plain step, and the last gradient."""
    model, averaged = DistributedDataParallel(Numbered(), **options), []
    if has_hook:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    wrappers = ddp.DdpWrappers(model)
    for is_plain in (False, False, False, True, True, False):
        model.zero_grad()
        with ddp.NoSync([]) if is_plain else wrappers.sync_if_needed():
            averaged.append(model.require_backward_grad_sync)
            model(torch.ones(1)).backward()
        assert [weight.grad.item() for weight in model.module.weights] == [0, 1, 2]
    return "".join("-+"[each] for each in averaged)


@pytest.mark.parametrize(
    ("options", "has_hook", "expected"),
    [
        ({}, False, "---++-"),
        ({"static_graph": True, "gradient_as_bucket_view": True}, False, "+--++-"),
        ({"find_unused_parameters": True}, False, "++++++"),
        ({}, True, "++++++"),
    ],
)
def test_one_rank_skips_an_all_reduce_that_changes_nothing(one_rank, options, has_hook, expected):
    assert one_rank.run(_alone, options, has_hook) == [expected]
