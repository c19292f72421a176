"""`to_plain` against the tables themselves."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from embedline.models import (
    DLRM,
    Batch,
    DCNv2,
    EmbeddingTables,
    JaggedEmbeddings,
    KeyedIds,
    Table,
    shard,
    to_plain,
)

KEYS = ["history", "shop", "unserved", "ad", "user", "viewer", "item", "never"]
LARGE = 2**58


def kinds(folder=None):
    disk = {"placement": "disk", "path": folder, "cache_bytes": 1 << 16} if folder else {}
    return [
        Table("user", None, 4, features=["user", "viewer"], pooling="mean"),
        Table("ad", None, 4, pooling="mean", **disk),
        Table("item", 30, 4, **disk),
        Table("shop", 30, 2, dtype=torch.bfloat16),
        Table("never", None, 4, pooling="mean", admit_after=9),
        Table("history", None, 3, pooling=None),
    ]


def some_ids(keys, rows, seed, longest=3):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (len(keys), rows), generator=generator)
    parts = [torch.randint(30, (int(n),), generator=generator) for n in lengths.sum(1)]
    fixed = ("item", "shop")
    ids = [p if key in fixed else (p - 15) * LARGE for key, p in zip(keys, parts, strict=True)]
    return torch.cat(ids), lengths


def keyed(keys, ids, lengths, **more):
    return KeyedIds(keys, ids, lengths=lengths.reshape(-1), **more)


def trained(tables):
    module = EmbeddingTables(tables, seed=0)
    module(keyed(KEYS, *some_ids(KEYS, 9, 0)))["user"].sum().backward()
    return module


def tensors(result):
    def of(part):
        if not isinstance(part, JaggedEmbeddings):
            return [part]
        padded = [
            method(length, side=side)
            for method in (part.to_padded_dense, part.padding_mask)
            for length, side in ((2, "left"), (2, "right"), (None, "left"))
        ]
        return [part.values(), part.offsets(), *padded]

    return {key: of(part) for key, part in result.to_dict().items()}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("keys", [KEYS, KEYS[1:], ["viewer", "unserved", "user"], ["never"]])
def test_every_kind_of_table_gives_what_it_gives_in_eval_mode(keys, weighted, tmp_path):
    tables = trained(kinds(tmp_path))
    plain = to_plain(tables)
    assert tables.training and not plain.training and 0 < len(tables.ids("ad")) < 30
    for rows, longest in ((40, 3), (1, 2), (3, 0)):
        ids, lengths = some_ids(keys, rows, 1, longest)
        batch = keyed(keys, ids, lengths, weights=torch.rand(len(ids)) if weighted else None)
        found, wanted = plain(batch), tables.eval()(batch)
        torch.testing.assert_close(tensors(found), tensors(wanted))
        if "history" not in keys:
            assert found.keys() == wanted.keys()
            torch.testing.assert_close(found.values(), wanted.values())
    tables.close()


def test_keys_may_differ_in_their_number_of_bags():
    tables = trained(kinds()).eval()
    ids, lengths = torch.tensor([1, 2, 3, 4]), torch.tensor([1, 2, 0, 1])
    batch = keyed(["shop", "item"], ids, lengths, stride_per_key=[1, 3])
    torch.testing.assert_close(tensors(to_plain(tables)(batch)), tensors(tables(batch)))


@pytest.mark.parametrize(("ids", "fails"), [([5, 0], True), ([0, -2], True), ([-1, -1], False)])
def test_an_id_outside_its_table_never_reaches_the_next(ids, fails):
    plain = to_plain(EmbeddingTables([Table("a", 5, 2), Table("b", 5, 2)]))
    batch = keyed(["a", "b"], torch.tensor(ids), torch.tensor([1, 1]))
    if fails:
        with pytest.raises(IndexError):
            plain(batch)
    else:
        assert not plain(batch).values().any()


@pytest.mark.parametrize("network", [DLRM, DCNv2])
def test_a_network_becomes_a_function_of_tensors(network):
    keys = ["ad", "user", "viewer", "item"]
    options = {"dropout": 0.5, "batch_norm": True, "linear": True, "head": "mmoe", "top_mlp": [8]}
    model = network(kinds()[:3], dense_features=2, **options)
    dense, (ids, lengths) = torch.randn(9, 2), some_ids(keys, 9, 0)
    batch = Batch(dense, keyed(keys, ids, lengths), torch.ones(9, 2))
    model(batch)[0].backward()
    plain, same_call = to_plain(model, features=keys), to_plain(model)
    assert model.training and not any(isinstance(m, EmbeddingTables) for m in plain.modules())
    logits = model.eval()(batch)[1].logits
    torch.testing.assert_close(same_call(batch)[1].logits, logits)
    torch.testing.assert_close(plain(dense, ids, lengths), logits.sigmoid())
    with pytest.raises(ValueError, match=r"\(features, rows\)"):
        plain(dense, ids, lengths.T)


class OfTensors(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids, lengths):
        return tensors(self.tables(keyed(KEYS, ids, lengths)))


@pytest.mark.slow
def test_torch_export_takes_every_kind_of_table_for_any_batch():
    model = OfTensors(trained(kinds())).eval()
    sizes = {"ids": {0: Dim("ids")}, "lengths": {1: Dim("rows")}}
    program = torch.export.export(to_plain(model), some_ids(KEYS, 5, 0), dynamic_shapes=sizes)
    module = program.module()
    for rows, longest in ((40, 5), (1, 1), (2, 0)):
        inputs = some_ids(KEYS, rows, 1, longest)
        torch.testing.assert_close(module(*inputs), model(*inputs))


def test_what_cannot_be_converted_is_refused():
    tables = EmbeddingTables([Table("a", 5, 2)])
    with pytest.raises(TypeError, match="Module"):
        to_plain(tables.tables)
    with pytest.raises(ValueError, match="no EmbeddingTables"):
        to_plain(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="`head`"):
        to_plain(tables, features=["a"])
    with pytest.raises(ValueError, match="distinct keys"):
        to_plain(DLRM(tables), features="a")


def refuses_a_sharded_model(*_):
    with pytest.raises(ValueError, match=r"sharded.*save_checkpoint"):
        to_plain(shard(DLRM([Table("a", 5, 2)]), torch.device("cpu")))


def test_a_sharded_model_is_refused(one_rank):
    one_rank.run(refuses_a_sharded_model)
