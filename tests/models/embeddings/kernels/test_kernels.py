"""The kernels against fbgemm and torch."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embedline.common import jit
from embedline.models import EmbeddingTables, HeldUpdates, KeyedIds, Table, TableOptimizer
from embedline.models.embeddings.kernels import backend, cpu, reference
from tests.support.loops import assert_identical, snapshot
from tests.support.tables import OPTIMIZERS, placed, pooled_in_torch, random_ids, weights_of

CLOSE = {"rtol": 1e-5, "atol": 1e-5}
seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)


@st.composite
def cases(draw, dims=(1, 3, 8, 20, 64, 128), poolings=("sum", "mean")):
    tables = [
        Table(
            f"t{n}",
            draw(st.sampled_from([1, 2, 7, 300, 5000])),
            draw(st.sampled_from(dims)),
            features=[f"f{n}_{k}" for k in range(draw(st.integers(1, 2)))],
            pooling=draw(st.sampled_from(poolings)),
        )
        for n in range(draw(st.integers(1, 3)))
    ]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    size, longest = draw(st.integers(1, 20)), draw(st.sampled_from([0, 1, 5]))
    weighted, width = draw(st.booleans()), sum(t.dim * len(t.features) for t in tables)
    steps = [
        (
            random_ids(tables, size, generator, weighted and poolings != ("mean",), longest),
            torch.rand(size, width, generator=generator) + 0.1,  # sums that cancel have no digits
        )
        for _ in range(3)
    ]
    return tables, steps


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_matches_fbgemm(optimizer, pooling):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    @seeded
    @given(cases(dims=(4, 8, 20, 64), poolings=(pooling,)))
    def check(case):
        tables, steps = case
        ours = EmbeddingTables(tables, TableOptimizer(optimizer, 0.1), seed=1)
        theirs = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(t.rows, t.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for t in tables],
            [at for at, table in enumerate(tables) for _ in table.features],
            optimizer=ops.OptimType[f"EXACT_{optimizer.upper()}"],
            pooling_mode=ops.PoolingMode[pooling.upper()],
            learning_rate=0.1,
        )
        for target, source in zip(theirs.split_embedding_weights(), weights_of(ours), strict=True):
            target.copy_(source)
        for ids, grad in steps:
            offsets = torch.nn.functional.pad(ids.lengths().cumsum(0), (1, 0))
            actual, expected = (
                ours(ids).values(),
                theirs(ids.values(), offsets, ids.weights_or_none()),
            )
            torch.testing.assert_close(actual, expected, **CLOSE)
            torch.autograd.backward([actual, expected], [grad, grad])
        torch.testing.assert_close(weights_of(ours), theirs.split_embedding_weights(), **CLOSE)

    check()


def torch_step(name, decay, weights):
    """torch's sparse optimizers have no weight decay, so it is added to the touched rows here."""
    kinds = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
    options = {} if name == "sgd" else {"eps": 1e-8}
    optimizer = kinds[name](weights, lr=0.1, **options) if name in kinds else None
    sums = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step():
        for weight, total in zip(weights, sums, strict=True):
            weight.grad = weight.grad.coalesce()
            rows, grad = weight.grad.indices()[0], weight.grad.values()
            grad += decay * weight[rows]
            if name == "sc_adagrad":
                total[rows] += grad.square()
                weight[rows] -= 0.1 * grad / (total[rows] + 1e-8)
            elif optimizer is None:
                total[rows] += grad.square().mean(1, keepdim=True)
                weight[rows] -= 0.1 * grad / (total[rows].sqrt() + 1e-8)
        if optimizer:
            optimizer.step()
        for weight in weights:
            weight.grad = None

    return step


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    """The second is what runs on a GPU."""
    with mock.patch.object(backend, "cpu", cpu if request.param == "cpu" else reference):
        yield


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("decay", [0.0, 0.01])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_matches_torch(kernels, optimizer, decay):
    @seeded
    @given(cases())
    def check(case):
        tables, steps = case
        ours = EmbeddingTables(tables, TableOptimizer(optimizer, 0.1, weight_decay=decay), seed=1)
        weights = [weight.double().requires_grad_() for weight in weights_of(ours)]
        step = torch_step(optimizer, decay, weights)
        for ids, grad in steps:
            factors = ids.weights_or_none()
            if factors is not None:
                factors.requires_grad_()
            actual, expected = ours(ids).values(), pooled_in_torch(tables, weights, ids)
            torch.testing.assert_close(actual, expected.float(), **CLOSE)
            expected.backward(grad.double())
            if factors is not None:
                expected_grad, factors.grad = factors.grad, None
            actual.backward(grad)
            if factors is not None:
                torch.testing.assert_close(factors.grad, expected_grad, rtol=1e-4, atol=1e-4)
            step()
        torch.testing.assert_close(weights_of(ours), [w.detach().float() for w in weights], **CLOSE)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 17])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_results_do_not_depend_on_the_thread_count(optimizer, count, monkeypatch):
    monkeypatch.setattr(jit, "_GRAIN", 1)
    tables = [Table(f"t{n}", 20_000, 20, pooling="mean") for n in range(count)]

    def run(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        module, generator = (
            EmbeddingTables(tables, TableOptimizer(optimizer), seed=1),
            torch.Generator(),
        )
        generator.manual_seed(0)
        for _ in range(2):
            pooled = module(random_ids(tables, 3000, generator, weighted=True)).values()
            pooled.backward(torch.randn(pooled.shape, generator=generator))
        return snapshot([pooled, module.state_dict()])

    expected = run(1)
    for threads in (2, 5):
        assert_identical(run(threads), expected)


def bags(keys, values, lengths):
    return KeyedIds(keys, torch.tensor(values), lengths=torch.tensor(lengths))


@pytest.mark.parametrize(
    ("ids", "kind", "message"),
    [
        (bags("xy", [1, 2, 5], [1, 2]), IndexError, "'y' has the id 5, but table 'b' .* 0 to 4"),
        (bags("xy", [-1, 2], [1, 1]), IndexError, "'x' has the id -1, but table 'a'"),
        (bags("xy", [2**32, 2], [1, 1]), IndexError, "'x' has the id 4294967296"),
        (bags("xy", [1, 2], [1, 2]), ValueError, "add up to the 2 ids"),
        (bags("xy", [1, 2], [3, -1]), ValueError, "must be 0 or more"),
        (bags("xyz", [1], [2**63 - 1, 2**63 - 1, 3]), ValueError, "add up"),
        (bags("xy", [1.0, 2.0], [1, 1]), ValueError, "tensor of integers"),
        (bags("wz", [1, 2], [1, 1]), ValueError, "lacks the features of all tables"),
        (bags("xyx", [1, 2, 3], [1, 1, 1]), ValueError, "a key twice"),
        (torch.ones(2), TypeError, "KeyedJaggedTensor or KeyedIds"),
    ],
)
def test_bad_ids_raise_before_anything_is_written(ids, kind, message):
    module = EmbeddingTables([Table("a", 9, 4, features="x"), Table("b", 5, 4, features="y")])
    before = snapshot(module.state_dict())
    with pytest.raises(kind, match=message):
        module(ids).values().sum().backward()
    assert_identical(snapshot(module.state_dict()), before)


def test_keys_may_come_in_any_order_and_with_others():
    module = EmbeddingTables([Table("x", 9, 4), Table("y", 9, 2)])
    pooled = module(bags("yzx", [1, 99, 2], [1, 1, 1]))
    assert_identical(
        [pooled["x"][0], pooled.to_dict()["y"][0]],
        [weights_of(module)[0][2], weights_of(module)[1][1]],
    )


@pytest.mark.parametrize("placement", ["device", "cached"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_held_updates_are_merged_scaled_clipped_or_dropped(kernels, optimizer, placement):
    tables, generator = placed(placement, optimizer=optimizer), torch.Generator().manual_seed(0)
    ours = EmbeddingTables(tables, TableOptimizer(optimizer, 0.1), seed=1)
    before = snapshot(ours.state_dict())
    weights = [weight.double().requires_grad_() for weight in weights_of(ours)]
    batches = [random_ids(tables, 6, generator, weighted=True) for _ in range(4)]
    with HeldUpdates(ours) as held:
        ours(batches.pop()).values().sum().backward()
        held.drop()
        for ids in batches:
            ours(ids).values().sum().backward()
            (pooled_in_torch(tables, weights, ids).sum() / 4).backward()
        assert_identical(snapshot(ours.state_dict()), before)
        held.scale(1 / 4)
        norm = torch.cat([weight.grad.to_dense().view(-1) for weight in weights]).norm().item()
        assert held.clip(2 * norm) == pytest.approx(norm)
        assert held.clip(norm / 2) == pytest.approx(norm)
        assert held.norm() == pytest.approx(norm / 2)
        held.apply()
    for weight in weights:
        weight.grad /= 2
    torch_step(optimizer, 0, weights)()
    torch.testing.assert_close(weights_of(ours), [w.detach().float() for w in weights], **CLOSE)
    assert ours.state_dict()["a.steps"] == 1


def test_held_updates_are_not_lost_silently():
    module = EmbeddingTables([Table("x", 9, 4)])
    held = HeldUpdates(module)
    with pytest.raises(RuntimeError, match="still held"), held:
        module(bags("x", [1], [1])).values().sum().backward()
    assert held.norm() == 2
    with pytest.raises(ValueError, match="no EmbeddingTables"):
        HeldUpdates(torch.nn.Linear(1, 1))


def test_a_norm_that_is_not_finite_cannot_be_clipped():
    module = EmbeddingTables([Table("x", 9, 4)])
    held = HeldUpdates(module)
    with pytest.raises(FloatingPointError, match="drop"), held:
        (module(bags("x", [1], [1])).values() / 0).sum().backward()
        held.clip(1.0)
    assert held.norm() == 0


def test_frozen_tables_and_a_second_backward():
    module, ids = EmbeddingTables([Table("x", 9, 4)]), bags("x", [1], [1])
    assert not module.requires_grad_(False)(ids).values().requires_grad
    loss = module.requires_grad_()(ids).values().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
    assert module.state_dict()["x.steps"] == 2


def test_a_backend_is_reached_only_through_its_interface(monkeypatch):
    names = [name for name in vars(backend.KernelBackend) if not name.startswith("_")]
    spy = mock.Mock(spec=names, wraps=cpu)
    monkeypatch.setattr(backend, "cpu", spy)
    module = EmbeddingTables(tables := placed("device"))
    ids = random_ids(tables, 4, torch.Generator().manual_seed(0), weighted=True)
    ids.weights_or_none().requires_grad_()
    with HeldUpdates(module) as held:
        module(ids).values().sum().backward()
        held.apply()
    assert {call[0] for call in spy.method_calls} == set(names)
