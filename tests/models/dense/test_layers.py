"""The fast dense layers, against plain torch and finite differences."""

import copy
import pickle

import pytest
import torch
from torch import nn

from embedline.common import buffers, jit
from embedline.models import DLRM, KeyedEmbeddings, Table, compile_dense
from embedline.models.dense import interaction, layers, linear, product
from embedline.models.dense.layers import MLP, CrossNetwork, DotInteraction
from embedline.models.embeddings.keyed import ReceivedEmbeddings
from embedline.readers import synthetic_batches
from tests.support import dense, tables
from tests.support.loops import FAMILY, assert_close, assert_identical, drain, outcome, plain_loop


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same_with_gradients(fast, plain, inputs):
    grad = random(*fast.shape[::-1]).T
    torch.testing.assert_close(
        [fast, torch.autograd.grad(fast, inputs, grad)],
        [plain, torch.autograd.grad(plain, inputs, grad)],
        rtol=1e-5,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("rows", "vectors", "dim"), [(0, 3, 4), (1, 2, 1), (5, 4, 3), (700, 27, 64), (70, 5, 130)]
)
def test_equals_plain_torch(rows, vectors, dim):
    module, joined = DotInteraction(vectors, dim), random(rows, vectors * dim).requires_grad_()
    fused, plain = module(joined), interaction.interact_in_torch(joined, module.pairs, vectors, dim)
    assert "Fused" in type(fused.grad_fn).__name__
    assert_same_with_gradients(fused, plain, joined)


def test_the_backward_for_few_registers_gives_the_same_bits(monkeypatch):
    module, joined, grads = DotInteraction(6, 70), random(9, 420).requires_grad_(), []
    for fit in (True, False):
        monkeypatch.setattr(interaction, "_FOUR_SUMS_FIT", fit)
        grads += torch.autograd.grad(module(joined), joined, random(9, module.width))
    assert torch.equal(*grads)


@pytest.mark.parametrize("blocks", [None, [4, 0, 8]])
def test_reads_embeddings_where_they_lie(blocks):
    keys, module, bottom = ["c", "a", "b"], DotInteraction(4, 4), random(5, 4).requires_grad_()
    source = (random(60) if blocks else random(5, 12)).requires_grad_()
    kind = ReceivedEmbeddings if blocks else KeyedEmbeddings
    pooled = kind(keys, [4] * 3, source, *[blocks] * bool(blocks))
    fused = layers.interact_in_place(module, bottom, pooled, "abc")
    joined = torch.cat([bottom, *(pooled[key] for key in "abc")], dim=1)
    plain = interaction.interact_in_torch(joined, module.pairs, 4, 4)
    assert_same_with_gradients(fused, plain, (bottom, source))
    assert_close(layers.interact_in_place(module, bottom, pooled, "abc"), plain)
    assert layers.interact_in_place(module, bottom[:4], pooled, "abc") is None


@pytest.mark.filterwarnings("ignore:Input #")
def test_finite_differences_to_the_second_order():
    def function(bottom, pooled):
        layout = interaction.VectorLayout(3, 2, [(0, 0, 2), (1, 2, 4), (1, 0, 4)])
        return interaction.FusedDotInteraction.apply(layout, bottom, pooled)

    # Central differences of a quadratic are exact, so a large step suits float32.
    inputs, limits = (random(3, 2), random(3, 4)), {"eps": 0.25, "atol": 1e-4, "rtol": 1e-4}
    inputs = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(function, inputs, **limits)
    assert torch.autograd.gradgradcheck(function, inputs, **limits)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_threads_change_no_bit(monkeypatch, has_openmp):
    module, joined = DotInteraction(5, 8), random(300, 40)
    expected = module(joined)
    monkeypatch.setattr(interaction, "threads_for", lambda work: 3)
    if not has_openmp:
        monkeypatch.setattr(jit, "_openmp", lambda: None)
    assert_identical(module(joined), expected)


@pytest.fixture
def own_product(monkeypatch):
    monkeypatch.setattr(linear, "_LEAST_WORK", 0)
    monkeypatch.setattr(product, "_has_slow_blas", lambda: True)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (7, 65, 64), (13, 130, 70), (130, 9, 3), (1100, 64, 129), (4, 5, 0)]
)
@torch.no_grad()
def test_the_product_with_any_strides_and_threads(own_product, monkeypatch, sizes):
    rows, depth, columns = sizes
    left, right, bias = random(rows, depth), random(depth, columns), random(2 * columns)[::2]
    exact, plain = left.double() @ right.double(), product.product(left, right)
    torch.testing.assert_close(plain, exact.float(), rtol=1e-5, atol=1e-4)
    monkeypatch.setattr(product, "threads_for", lambda work: 3)
    for layout in (lambda t: t.T.contiguous().T, lambda t: t.repeat_interleave(2, 1)[:, ::2]):
        assert torch.equal(product.product(layout(left), right), plain)
        assert torch.equal(product.product(left, layout(right)), plain)
    fused = product.product(left, right, bias, relu=True)
    torch.testing.assert_close(fused, (exact + bias).relu().float(), rtol=1e-5, atol=1e-4)
    assert product.product(left * torch.nan, right, bias, relu=True).isnan().all()
    with pytest.raises(RuntimeError, match="shapes"):
        product.product(left, right[1:])


def test_a_gradient_that_the_caller_holds_is_left_alone(own_product):
    grad = random(9, 3)
    MLP.of([5, 7, 3])(random(9, 5)).backward(given := grad.clone())
    assert torch.equal(given, grad)


@pytest.mark.parametrize("holder", [None, "a view", "the graph"])
def test_the_gradient_takes_the_place_of_embeddings_that_no_one_holds(holder):
    module, source, seen = DotInteraction(16, 64), random(1024, 1024).requires_grad_(), []
    (expected,) = torch.autograd.grad(module(source).sum(), source)
    joined = buffers.empty(source.shape).copy_(source)
    joined.register_hook(lambda grad: seen.append(grad.data_ptr()))
    loss, address = module(joined).sum(), joined.data_ptr()
    view = joined[3].detach() if holder == "a view" else source[3]
    del joined
    for _ in range(1 + (holder == "the graph")):
        (grad,) = torch.autograd.grad(loss, source, retain_graph=holder == "the graph")
        assert torch.equal(grad, expected) and torch.equal(view, source[3])
    assert (address in seen) == (holder is None)


def test_a_gradient_of_zeros_without_memory(own_product):
    values = random(400, 130).requires_grad_()
    for module in MLP.of([130, 70]), CrossNetwork(130, 1, 70), DotInteraction(10, 13):
        assert not torch.autograd.grad(module(values).sgn().sum(), values)[0].any()


def test_saved_tensors_may_come_back_with_other_strides(own_product):
    module, values = MLP.of([130, 70]), random(400, 130).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().T.contiguous(), torch.t):
        fast = module(values)
    assert_same_with_gradients(fast, nn.Sequential.forward(module, values), [values])


def test_fused_layers_equal_plain_ones(own_product):
    mlp, values = MLP.of([5, 7, 3]), random(9, 5).requires_grad_()
    fast, inputs = mlp(values), (values, *mlp.parameters())
    assert "LinearReLU" in type(fast.grad_fn).__name__
    assert_same_with_gradients(fast, nn.Sequential(*mlp)(values), inputs)

    def second_order(network):
        (grad,) = torch.autograd.grad(network(values).square().sum(), values, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs)

    assert_close(second_order(mlp), second_order(nn.Sequential(*mlp)))
    assert mlp(values * torch.nan).isnan().all()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("module", [MLP.of([9, 20, 3]), CrossNetwork(9, 3, 2)], ids=type)
def test_fast_layers_to_the_second_order(own_product, module, autocast, monkeypatch):
    inputs = random(300, 9).requires_grad_(), *module.parameters()

    def run():
        with torch.autocast("cpu", enabled=autocast):
            result = module(inputs[0])
        loss = result.float().square().mean()
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        (grad,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        second = torch.autograd.grad(grad.square().sum(), inputs)
        return type(result.grad_fn).__name__, [result, *first, *second]

    node, fast = run()
    monkeypatch.setattr(linear, "_LEAST_WORK", 2**60)
    assert node in ("LinearReLUBackward", "_CrossBackward")
    for found, expected in zip(fast, run()[1], strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).norm() <= (0.03 if autocast else 1e-5) * expected.norm()


def test_the_interaction_stays_fused_under_autocast():
    module, joined = DotInteraction(3, 2), random(4, 6).requires_grad_()
    with torch.autocast("cpu"):
        result = module(joined)
    assert "Fused" in type(result.grad_fn).__name__
    assert_identical(result, module(joined))


def test_hooks_on_bypassed_layers_are_called(own_product):
    shapes, model = [], DLRM([Table("a", 9, 4)], top_mlp=(6,))
    for module in (model.interaction, model.top[0], model.bottom[1]):
        module.register_forward_hook(lambda module, inputs, result: shapes.append(result.shape[1]))
    model(next(synthetic_batches(model.embeddings.tables, 3)))
    assert shapes == [128, 5, 6]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "module", [DotInteraction(3, 2), MLP.of([6, 4]), CrossNetwork(6, 2, 3)], ids=type
)
def test_tracers_and_transforms_get_plain_torch(own_product, module):
    joined = random(4, 6)
    expected = module(joined)
    others = torch.fx.symbolic_trace(module), torch.jit.script(module)
    for other in (*others, pickle.loads(pickle.dumps(module))):
        assert_close(other(joined), expected)
    assert_close(torch.func.vmap(module)(joined[None])[0], expected)
    assert_close(copy.deepcopy(module).double()(joined.double()).float(), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(module(joined).float(), expected, rtol=0.05, atol=0.05)


def test_an_interaction_from_the_meta_device_works():
    with torch.device("meta"):
        module = DotInteraction(3, 2)
    joined = random(4, 6).double()
    assert_identical(module.to_empty(device="cpu")(joined), DotInteraction(3, 2)(joined))


def _compiled_equals_eager(name, whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model, optimizer = dense.ours()
    expected = outcome(plain_loop(model, optimizer, tables.make_batches(4)), model, optimizer)
    model, optimizer = dense.ours()
    trained = (torch.compile if whole else compile_dense)(model, backend=backend)
    with FAMILY[name](trained, optimizer, "cpu") as pipeline:
        assert_close(outcome(drain(pipeline, tables.make_batches(4)), model, optimizer), expected)
        assert all(call.pipelined and not call.fallbacks for call in pipeline.explain())
    assert any("bmm" in graph.code for graph in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse_dist", "prefetch"])
def test_a_compiled_dense_part_equals_the_eager_one(two_ranks, name):
    two_ranks.run(_compiled_equals_eager, name, whole=False)


@pytest.mark.slow
def test_each_of_torchs_own_modules_is_compiled():
    """There are more of them than torch compiles graphs for one function."""
    graphs, model = [], nn.ModuleList(nn.Sequential(nn.Linear(2, n)) for n in range(1, 13))
    compile_dense(model, backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=False)
    for module in model:
        assert torch.equal(module(values := random(3, 2)), module.forward(values))
    assert len(graphs) == 12


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_stays_pipelined():
    _compiled_equals_eager("sparse_dist", whole=True)


def _exchange_equals_one_process():
    """Rank 1 has more rows, and `values()` is first asked for without gradients."""
    model, twin = dense.ours()[0], dense.in_torch()[0]
    ids = tables.make_batches(1, size=2 + torch.distributed.get_rank())[0].sparse_features
    pooled, expected = model.module.embeddings(ids), twin.embeddings(ids)
    with torch.no_grad():
        pooled.values()
    assert pooled.values().requires_grad
    assert_close(pooled.to_dict(), expected.to_dict())


def test_received_embeddings_equal_those_of_one_process(two_ranks):
    two_ranks.run(_exchange_equals_one_process)
