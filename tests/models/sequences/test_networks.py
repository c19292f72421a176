"""SASRec and the two-tower model: their loss, and their training on one rank and on several."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from embedline.models import (
    EmbeddingTables,
    KeyedIds,
    NegativeSampler,
    SASRec,
    SequenceBatch,
    Table,
    TableOptimizer,
    TwoTower,
    balance_tokens,
    make_optimizer,
    shard,
)
from embedline.models.integration import jagged
from embedline.models.sequences.batch import FEATURES, bags_by_key
from embedline.pipelines import CustomStage
from tests.support.loops import EXACT, PIPELINES, assert_identical, drain, plain_loop

pytestmark = pytest.mark.slow
ITEMS, KINDS = 30, ["sasrec", "two-tower"]
SAMPLER = NegativeSampler(torch.arange(ITEMS), 12)


def build(kind, rows=None, **options):
    torch.manual_seed(0)
    table = Table("item", rows, 8, features=FEATURES, pooling=None, sharding="row_wise", init=0.5)
    tables = EmbeddingTables([table], TableOptimizer("sgd", 0.1))
    if kind == "sasrec":
        return SASRec(tables, max_length=12, heads=2, dropout=0, **options)
    return TwoTower(tables, hidden=[5], **options)


def sequences(seed, lengths=(12, 1, 9, 2, 1, 3)):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(ITEMS, (length + 1,), generator=generator) for length in lengths]


def batch_of(kind, some, seed=0, weight=0.05):
    if kind == "sasrec":
        bags = [each[:-1] for each in some] + [each[1:] for each in some]
    else:
        bags = [each[::2] for each in some] + [each[1::2] for each in some]
    values = torch.cat([torch.zeros(0, dtype=torch.long), *bags])
    ids = KeyedIds(["history", "target"], values, lengths=torch.tensor([*map(len, bags)]).long())
    return SequenceBatch(ids, weight * torch.tensor([len(each) ** -0.5 for each in some]), seed)


def rows_of(model):
    return getattr(model, "module", model).embeddings.read("item", torch.arange(ITEMS))


def _full_softmax(kind, model, rows, some, weights):
    """Each prefix on its own, through the padded path, against all items."""
    total = 0
    for own, weight in zip(some, weights, strict=True):
        cases = [(own[:at], own[at : at + 1]) for at in range(1, len(own))]
        for history, targets in cases if kind == "sasrec" else [(own[::2], own[1::2])]:
            query = model.queries(rows[history][None], torch.tensor([len(history)]))
            scores = (model.items(rows) * query).sum(1)
            left_out = {*targets.tolist(), *([] if model.keep_seen else history.tolist())}
            others = [item for item in range(ITEMS) if item not in left_out]
            for target in targets.tolist():
                total = total - weight * scores[[target, *others]].log_softmax(0)[0]
    return total


@pytest.mark.parametrize("keep_seen", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_with_all_items_as_negatives_the_loss_and_gradients_are_a_full_softmaxs(kind, keep_seen):
    model, some = build(kind, ITEMS, keep_seen=keep_seen), sequences(0)
    batch, rows = NegativeSampler(torch.ones(ITEMS))(batch_of(kind, some)), rows_of(model)
    expected = _full_softmax(kind, model, rows.requires_grad_(), some, batch.weights)
    of_rows, *of_dense = torch.autograd.grad(expected, [rows, *model.parameters()])
    (loss := model(batch)[0]).backward()
    torch.testing.assert_close(
        [loss, rows_of(model), *(each.grad for each in model.parameters())],
        [expected, rows - 0.1 * of_rows, *of_dense],
        atol=2e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_query_is_the_same_with_and_without_padding(kind):
    model, lengths = build(kind).eval(), torch.tensor([4, 1, 7])
    padded = torch.randn(3, 9, 8)
    jagged = padded[torch.arange(9) < lengths[:, None]]
    torch.testing.assert_close(model.queries(jagged, lengths), model.queries(padded, lengths))


def _with_stages(schedule, balances=False):
    stage = CustomStage("negatives", SAMPLER, reads="host_batch", writes="host_batch")
    schedule = schedule.insert(stage, after="load")
    stage = CustomStage("balance", balance_tokens, reads="batch", writes="batch", communicates=True)
    return schedule.insert(stage, after="copy", lane="balance") if balances else schedule


def _steps(kind, rank=0, ranks=1):
    """One step has a single sequence, so the other ranks' batches are empty."""
    steps = [sequences(0), sequences(1), sequences(2, [5]), sequences(3)]
    return [batch_of(kind, own[rank::ranks], at, 0.05 * ranks) for at, own in enumerate(steps)]


def _weights(model):
    return [rows_of(model), *(each.detach().cpu() for each in model.parameters())]


def _plain(kind, rows=None):
    model = build(kind, rows)
    plain_loop(model, make_optimizer(model, lr=0.1), [*map(SAMPLER, _steps(kind))])
    return _weights(model)


def _pipelined(kind, name="sparse_dist", balances=False, device="cpu", rows=None):
    model, place = build(kind, rows).to(device), ()
    if dist.is_initialized():
        model, place = shard(model, "cpu"), (dist.get_rank(), dist.get_world_size())
    options = {"schedule": lambda schedule: _with_stages(schedule, balances)}
    with PIPELINES[name](model, make_optimizer(model, lr=0.1), device, **options) as pipeline:
        outputs = drain(pipeline, _steps(kind, *place))
    return _weights(model), [len(output.labels) for output in outputs]


@pytest.mark.parametrize("kind", KINDS)
def test_negatives_from_a_stage_give_a_plain_loops_bits(kind):
    for name in EXACT:
        assert_identical(_pipelined(kind, name)[0], _plain(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_row_wise_ranks_train_as_one_process_with_and_without_balancing(kind, two_ranks):
    gaps = []
    for balances in (False, True):
        (first, targets), (second, others) = two_ranks.run(_pipelined, kind, balances=balances)
        torch.testing.assert_close([first, second], [_plain(kind)] * 2, atol=2e-5, rtol=1e-4)
        gaps.append(abs(targets[0] - others[0]))
    assert gaps[1] <= 2 < gaps[0]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_trains_as_the_cpu(kind, device):
    found = _pipelined(kind, device=device, rows=ITEMS)[0]
    torch.testing.assert_close(found, _plain(kind, ITEMS), atol=1e-3, rtol=1e-3)


def _on_torchrec(kind, balances):
    import torchrec

    own, name = build(kind, ITEMS), "embeddings.embeddings.item.weight"
    config = torchrec.EmbeddingConfig(ITEMS, 8, "item", feature_names=list(FEATURES))
    first, own.embeddings = rows_of(own), torchrec.EmbeddingCollection([config])
    own.state_dict()[name].copy_(first)
    model = shard(own, "cpu", sharding="row_wise", table_optimizer=TableOptimizer("sgd", 0.1))
    steps = [
        replace(batch, ids=jagged(batch.ids.keys(), batch.ids.values(), batch.ids.lengths().int()))
        for batch in _steps(kind, dist.get_rank(), 2)
    ]
    options = {"schedule": lambda schedule: _with_stages(schedule, balances)}
    with PIPELINES["sparse_dist"](
        model, make_optimizer(model, lr=0.1), "cpu", **options
    ) as pipeline:
        drain(pipeline, steps)
    return model.state_dict()[name].local_shards()[0].tensor.detach()


@pytest.mark.parametrize(("kind", "balances"), [("sasrec", True), ("two-tower", False)])
def test_torchrecs_collection_trains_alike(kind, balances, two_ranks):
    rows = torch.cat(two_ranks.run(_on_torchrec, kind, balances))
    torch.testing.assert_close(rows, _plain(kind, ITEMS)[0], atol=2e-5, rtol=1e-4)


def _balanced(lengths_by_rank):
    def listed(batch):
        histories, targets = (ids.split(n.tolist()) for ids, n in bags_by_key(batch.ids).values())
        parts = zip(histories, targets, batch.weights.tolist(), strict=True)
        return [(history.tolist(), target.tolist(), weight) for history, target, weight in parts]

    batch = batch_of("two-tower", sequences(dist.get_rank(), lengths_by_rank[dist.get_rank()]))
    return listed(batch), listed(balance_tokens(batch))


@pytest.mark.parametrize("lengths", [[[9, 9, 8, 4, 3], [], [1, 2]], [[], [], []], [[], [], [3]]])
def test_balancing_keeps_every_sequence_whole(lengths, three_ranks):
    before, after = zip(*three_ranks.run(_balanced, lengths), strict=True)
    assert sorted(e for own in after for e in own) == sorted(e for own in before for e in own)
    loads = [sum(len(history) + len(target) for history, target, _ in own) for own in after]
    assert max(loads) - min(loads) <= 4


def test_mistakes_name_their_fix():
    with pytest.raises(ValueError, match="Pass it through a NegativeSampler"):
        build("sasrec")(batch_of("sasrec", sequences(0)))
    with pytest.raises(ValueError, match="one target for each item"):
        build("sasrec")(SAMPLER(batch_of("two-tower", sequences(0))))
    with pytest.raises(ValueError, match="must be 0 to 12"):
        build("sasrec")(SAMPLER(batch_of("sasrec", sequences(0, [13]))))
    with pytest.raises(ValueError, match="need a table with pooling=None"):
        TwoTower(EmbeddingTables([Table("item", 5, 4, features=FEATURES)]))
    with pytest.raises(ValueError, match="heads must divide 6"):
        SASRec(Table("item", None, 6), heads=4)
