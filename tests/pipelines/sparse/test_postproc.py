"""Modules that compute a sharded module's input: they run ahead only if that changes nothing."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn

from embedline.pipelines import EvalPipelineSparseDist
from examples import custom_module
from tests.support import sharded, toy
from tests.support.fake_cuda import FakeCuda
from tests.support.loops import (
    FAMILY,
    assert_identical,
    check_against_reference,
    drain,
    outcome,
    plain_loop,
)
from tests.trainer.checkpoint.test_resume import check_resumes

pytestmark = pytest.mark.slow
RUNS = []
"""The tag of each `Shift` that ran, and whether it ran on a lane."""
DRIVING = ["sparse_dist", "prefetch", "semi_sync", "lite", "fused"]


class Shift(nn.Module):
    def __init__(self, tag="shift", effect=None):
        super().__init__()
        self.tag, self.effect, self.step = tag, effect, 1
        self.register_buffer("offset", torch.tensor(2))

    def forward(self, ids):
        RUNS.append((self.tag, threading.current_thread() is not threading.main_thread()))
        extra = self.effect(self, ids) if self.effect else 0
        return (ids + self.offset + self.step + self.training + extra) % 100


class Pair(nn.Module):
    def forward(self, parts, scale):
        return {"sum": (parts[0] + parts[1]["item"]) * scale % 100, "first": parts[0] // 2}


def simple(model, batch):
    return model.items(model.shift(batch["item"]))


def chained(model, batch):
    shifted = model.shift(batch["item"])
    pair = model.pair([model.again(shifted), batch], scale=3)
    return model.items(pair["sum"]) + model.users(pair["first"]) + model.items(shifted)


def twice(model, batch):
    return model.items(model.shift(batch["item"])) + model.users(model.shift(batch["item"]))


class Model(custom_module.Model):
    def __init__(self, embed, effect):
        super().__init__()
        self.users = custom_module.ShardedTable(100, 8, lr=1.0)
        self.shift, self.again, self.pair = Shift(effect=effect), Shift("again"), Pair()
        self.embed = embed

    def look_up(self, batch):
        return self.embed(self, batch)

    def forward(self, batch, looked_up=None):
        embeddings = self.look_up(batch) if looked_up is None else looked_up
        logits = self.dense(nn.functional.dropout(embeddings, 0.1, self.training)).squeeze(1)
        loss = (logits - batch["clicked"] + batch["item"] / 100).square().mean()
        return loss, loss.detach()


def build(embed=simple, effect=None, prepare=lambda model: None):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = Model(embed, effect)
    prepare(model)
    return model, torch.optim.SGD(model.dense.parameters(), lr=0.1)


def batches():
    return [
        {**b, "number": torch.tensor(n)} for n, b in enumerate(custom_module.make_batches(7, 8))
    ]


_PLAIN_RESULTS = {}


def compare(name, build, between=lambda model, step: None, case=None, **options):
    """Assert a plain loop's result, and return the calls' reports. RUNS are the pipeline's.

    Calls with an equal `case` share one run of the plain loop.
    """

    def run(loop):
        model, optimizer = build()
        RUNS.clear()
        steps = iter(range(99))
        outputs, reports = loop(model, optimizer, lambda: between(model, next(steps)))
        return outcome([outputs, random.random(), torch.rand(1)], model, optimizer), reports

    def pipelined(model, optimizer, after_step):
        with FAMILY[name](model, optimizer, "cpu", pipeline_postproc=True, **options) as pipeline:
            outputs = drain(pipeline, batches(), after_step)
            assert "forward" not in vars(model.shift)
            return outputs, [call for call in pipeline.explain() if call.mode]

    def plain(model, optimizer, after_step):
        return plain_loop(model, optimizer, batches(), after_step=after_step), None

    if case is None or case not in _PLAIN_RESULTS:
        _PLAIN_RESULTS[case], _ = run(plain)
    actual, reports = run(pipelined)
    assert_identical(actual, _PLAIN_RESULTS[case])
    return reports


def _runs_ahead_once(name):
    for embed, calls in ((simple, 1), (twice, 2), (chained, 2)):
        reports = compare(name, partial(build, embed), case=("embed", embed))
        assert {(call.pipelined, call.fallbacks) for call in reports} == {(True, 0)}
        assert [ahead for _, ahead in RUNS] == [False] * calls + [True] * 6 * calls
    assert reports[0].input == "pair([again(shift(batch['item'])), batch], scale=3)['sum']"


@pytest.mark.parametrize("name", DRIVING)
def test_postprocs_run_ahead_once(ranks, name):
    ranks.run(_runs_ahead_once, name)


def counts(module, ids):
    return module.offset.add_(1)


def counts_in_python(module, ids):
    module.step += 1
    return 0


def draws(module, ids):
    return torch.randint(5, ids.shape)


def draws_in_python(module, ids):
    return random.randrange(5)


def draws_in_numpy(module, ids):
    return int(np.random.randint(5))


def overwrites(module, ids):
    return ids.data.add_(1)


def overwrites_in_numpy(module, ids):
    ids.numpy()[0] += 1
    return 0


def communicates(module, ids):
    dist.all_reduce(total := ids.sum())
    return total


def changes_the_result(model, batch):
    return model.items(model.shift(batch["item"]).clamp_(max=50))


def computes_the_argument(model, batch):
    return model.items(model.shift(batch["item"] + 1))


def with_parameter(model):
    model.shift.scale = nn.Parameter(torch.ones(1))


def with_generator(model):
    model.shift.generator = np.random.default_rng(0)


def with_script(model):
    model.script = torch.jit.trace(nn.ReLU(), torch.arange(2))
    model.embed = lambda model, batch: model.items(model.script(model.shift(batch["item"])))


def with_hook(model):
    model.shift.part = nn.Identity()
    model.shift.part.register_forward_hook(print)


def _stays_in_place():
    for arguments, reason in [
        ({"effect": counts}, "shift, which cannot run ahead: it changes its own buffers"),
        ({"effect": counts_in_python}, "changes its own buffers or attributes"),
        ({"effect": draws}, "draws random numbers"),
        ({"effect": draws_in_python}, "draws random numbers"),
        ({"effect": draws_in_numpy}, "draws random numbers"),
        ({"effect": overwrites}, "changes its argument"),
        ({"effect": overwrites_in_numpy}, "changes its argument"),
        ({"effect": communicates}, "communicates"),
        ({"embed": changes_the_result}, "shift(batch['item']) is changed inside forward"),
        ({"embed": computes_the_argument}, "cannot run ahead: argument 0 is computed"),
        ({"prepare": with_parameter}, "its parameter scale is trained"),
        ({"prepare": with_generator}, "holds a Generator"),
        ({"prepare": with_script}, "compiled or scripted module, such as script,"),
        ({"prepare": with_hook}, "its part part has a forward hook"),
    ]:
        (report,) = compare("fused", partial(build, **arguments))
        assert not report.pipelined and reason in report.reason, (arguments, report)
        assert RUNS == [("shift", False)] * 7


def test_a_module_with_a_side_effect_stays_in_place(ranks):
    ranks.run(_stays_in_place)


class Later(nn.Module):
    """Has a side effect in batch 3 only, and on the last rank only unless it is a collective."""

    def __init__(self, effect):
        super().__init__()
        self.shift, self.effect = Shift(), effect

    def forward(self, batch):
        is_mine = self.effect is communicates or dist.get_rank() == dist.get_world_size() - 1
        if batch["number"] == 3 and is_mine:
            if self.effect is None:
                batch["item"] = batch["item"] // 2
            else:
                return self.shift((batch["item"] + self.effect(self.shift, batch["item"])) % 100)
        return self.shift(batch["item"])


def _later_side_effects():
    for effect in (counts, counts_in_python, draws, overwrites, communicates, None):
        prepare = partial(lambda effect, model: setattr(model, "shift", Later(effect)), effect)
        whole_batch = partial(build, lambda m, batch: m.items(m.shift(batch)), prepare=prepare)
        for name in ("sparse_dist", "semi_sync"):
            (report,) = compare(name, whole_batch, case=("later", effect))
            assert report.pipelined and 1 <= report.fallbacks <= 4, (effect, report)


def test_a_side_effect_in_a_later_batch_happens_in_forward(ranks):
    ranks.run(_later_side_effects)


def _changes_between_steps(name):
    changes = (
        lambda module: setattr(module, "step", 7),
        lambda module: module.offset.data.add_(5),
        lambda module: module.load_state_dict({"offset": torch.tensor(9)}),
        lambda module: module.eval(),
    )
    for number, change in enumerate(changes):

        def between(model, step, change=change):
            if step == 1 and dist.get_rank() == 0:
                change(model.shift)

        (report,) = compare(name, build, between, case=("change", number))
        assert 1 <= report.fallbacks <= 3  # of the five batches after the change


@pytest.mark.parametrize("name", ["sparse_dist", "prefetch", "semi_sync", "fused"])
def test_a_change_between_steps_outdates_the_results_in_flight(ranks, name):
    ranks.run(_changes_between_steps, name)


EPOCH = 0


class Salted(nn.Module):
    salt = 0

    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.tensor([3.0]), requires_grad=False)
        self.register_buffer("unset", torch.tensor(float("nan")), persistent=False)

    def forward(self, ids):
        return (ids + EPOCH + self.salt + self.frozen[0].long()) % 100


def _outside_state():
    def prepare(model):
        globals()["EPOCH"] = Salted.salt = 0
        model.shift = Salted()

    for change in (lambda: globals().update(EPOCH=1), lambda: setattr(Salted, "salt", 1)):
        between = partial(lambda change, model, step: step == 1 and change(), change)
        (report,) = compare("prefetch", partial(build, prepare=prepare), between)
        assert report.pipelined and 1 <= report.fallbacks <= 3


def test_globals_and_class_attributes_count_as_state(one_rank):
    one_rank.run(_outside_state)


def _resumes(name, folder):
    def built(label):
        model, optimizer = build(chained)
        model.shift.offset += label  # loading must replace it
        return model, optimizer

    check_resumes(name, built, batches, folder)


@pytest.mark.parametrize("name", ["prefetch", "semi_sync"])
def test_a_checkpoint_resumes_exactly(ranks, name, tmp_path):
    ranks.run(_resumes, name, tmp_path)


def draws_in_training(module, ids):
    return torch.randint(5, ids.shape) if module.training else 0


def _modes(effect):
    def run(step, evaluate, model, optimizer, state_dict=lambda: None):
        outputs = [step() for _ in range(3)]
        model.eval()
        with torch.inference_mode():
            outputs += evaluate()
        model.train()
        state_dict()  # Fused records its calls again, with results in flight
        return outcome(outputs + [step() for _ in range(4)], model, optimizer)

    both, data = build(effect=effect), iter(batches())
    step, evaluate = (
        lambda: plain_loop(*both, [next(data)])[0],
        lambda: plain_loop(*both, batches()),
    )
    expected = run(step, evaluate, *both)
    both, data = build(effect=effect), iter(batches())
    RUNS.clear()
    with FAMILY["fused"](*both, "cpu", pipeline_postproc=True) as pipeline:
        step, evaluate = partial(pipeline.progress, data), partial(drain, pipeline, batches())
        assert_identical(run(step, evaluate, *both, pipeline.state_dict), expected)
        reports = {call.mode: call.pipelined for call in pipeline.explain() if call.mode}
    assert reports == {"train": effect is None, "eval": True} and len(RUNS) == 14


@pytest.mark.parametrize("effect", [None, draws_in_training])
def test_training_and_evaluation_are_judged_apart(ranks, effect):
    ranks.run(_modes, effect)


def _other_options():
    (report,) = compare("semi_sync", build)
    assert report.ahead == ("input_dist",) and "strict=True" in report.reason
    report, _ = check_against_reference(
        "semi_sync", build, batches, strict=True, pipeline_postproc=True
    )
    assert report.ahead == ("input_dist", "lookup")
    (report,) = compare("prefetch", build, micro_batches=2)
    assert report.pipelined and len(RUNS) == 7
    for name in ("sparse_dist", "prefetch", "fused"):  # only an explicit True runs it ahead
        report, _ = check_against_reference(name, build, batches)
        assert not report.pipelined
    model, _ = build()
    with EvalPipelineSparseDist(model.eval(), None, "cpu", pipeline_postproc=True) as pipeline:
        assert_identical(drain(pipeline, batches()), plain_loop(model, None, batches()))
        assert pipeline.explain()[0].pipelined


def test_staleness_micro_batches_and_the_defaults(ranks):
    ranks.run(_other_options)


class Fails(nn.Module):
    def forward(self, batch):
        if batch["number"] == 2:
            raise KeyError("no such feature")
        return batch["ids"] + 0


def test_an_error_is_raised_only_by_a_forward_that_makes_the_call(caplog):
    def run(skips):
        model, optimizer = toy.build(
            lambda m, b: b["dense"] if skips and b["number"] == 2 else m.table(m.fails(b))
        )
        model.fails = Fails()
        with FAMILY["prefetch"](model, optimizer, "cpu", pipeline_postproc=True) as pipeline:
            return drain(pipeline, toy.make_batches())

    assert len(run(skips=True)) == 7
    with pytest.raises(KeyError, match="no such feature"):
        run(skips=False)
    assert "fails could not run ahead for a batch: KeyError" in caplog.text


@pytest.mark.parametrize("name", ["sparse_dist", "prefetch", "semi_sync", "fused"])
def test_every_access_is_ordered_on_streams(name):
    with FakeCuda().installed() as cuda:
        model, optimizer = toy.build(
            lambda m, batch: m.table(ids := m.shift(batch["ids"])) + ids[0]
        )
        model.shift = Shift()
        with FAMILY[name](model, optimizer, "cpu", pipeline_postproc=True) as pipeline:
            for step in (1, 2):
                model.shift.step = step
                drain(pipeline, map(toy.make_batch, range(6)))
            assert pipeline.explain()[0].pipelined
    assert cuda.violations == []


class Rehash(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("modulus", torch.tensor(5))  # DDP rewrites it in every forward

    def forward(self, ids):
        RUNS.append("rehash")
        parts = [ids[key] for key in sharded.KEYS]
        values = torch.cat([part.values() for part in parts]) % self.modulus
        lengths = torch.cat([part.lengths() for part in parts])
        return torchrec.KeyedJaggedTensor(sharded.KEYS, values, lengths=lengths)


def rehashed(model, batch):
    ids = model.dense.rehash(batch.ids)
    return [model.first(ids), model.second(ids)]


class Dense(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.rehash = layers, Rehash()

    def forward(self, values):
        return self.layers(values)


class RehashingModel(sharded.Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dense = Dense(self.dense)


def _torchrec(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded, "Model", RehashingModel)
        build = partial(sharded.build, embed=rehashed)
        RUNS.clear()
        calls = check_against_reference(name, build, sharded.make_batches, pipeline_postproc=True)
    assert {(call.pipelined, call.fallbacks) for call in calls} == {(True, 0)}
    assert len(RUNS) == 2 * len(sharded.make_batches())  # the plain loop's, and the pipeline's


@pytest.mark.parametrize("name", ["sparse_dist", "fused"])
def test_one_result_feeds_two_torchrec_collections(ranks, name):
    ranks.run(_torchrec, name)


HELD = {
    "keyed jagged": (
        lambda ids: torchrec.KeyedJaggedTensor(["a"], ids, offsets=torch.tensor([0, 1, 3])),
        lambda held: held["a"].values().sum() + held.lengths()[0] + held.length_per_key()[0],
    ),
    "jagged": (
        lambda ids: torchrec.JaggedTensor(ids, lengths=torch.tensor([1, 2])),
        lambda held: held.values().sum() + held.offsets()[1],
    ),
    "keyed": (
        lambda ids: torchrec.KeyedTensor(["a", "b"], [2, 1], ids.unsqueeze(0)),
        lambda held: held["a"].sum(),
    ),
}


def _read_held(module, ids):
    return HELD[module.kind][1](module.held)


def _holds_a_container(kind):
    def hold(model):
        model.shift.kind, model.shift.held = kind, HELD[kind][0](torch.tensor([3, 4, 5]))

    def change(model, step):
        if step == 3:
            model.shift.held.values().add_(1)

    build_holder = partial(build, effect=_read_held, prepare=hold)
    call, *_ = compare("sparse_dist", build_holder)
    assert call.pipelined and not call.fallbacks
    call, *_ = compare("sparse_dist", build_holder, change)
    assert call.pipelined and call.fallbacks


@pytest.mark.parametrize("kind", HELD)
def test_a_held_torchrec_container_may_fill_its_caches_but_a_change_is_seen(one_rank, kind):
    one_rank.run(_holds_a_container, kind)
