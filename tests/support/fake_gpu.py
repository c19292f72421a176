"""A stand-in for a whole GPU, which reports each time that the host would wait for it.

Its tensors are on the "meta" device, and their numbers are in host memory that only operators and
Triton's interpreter reach. So mixing devices fails as it would on a GPU. A copy to the host holds
rubbish until an event behind it has been seen to be over, and the pinned source of a copy to the
device must not change until then. Streams are those of `FakeCuda`.

The GPU is as late as it can be without holding the host up: an event is over only once the host has
waited for it, or has called `next_step()`.
"""

import contextlib
import inspect
import os
import threading
import traceback
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from embedline.common import devices
from embedline.models import triton_support
from tests.support import fake_cuda, interpreter

GPU = torch.device("meta")
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_READ_VALUES = {"_local_scalar_dense", "equal", "is_nonzero", "allclose"}


class Event(fake_cuda.Event):
    def __bool__(self):
        return True

    def query(self):
        is_over = self.is_awaited or self.step < self.gpu.step
        if is_over:
            self.gpu.host_is_after(self)
        return is_over

    def synchronize(self):
        if not self.query():
            self.gpu.note_wait(f"a wait for an event of {self.stream.name}")
            self.is_awaited = True
            self.query()


class Stream(fake_cuda.Stream):
    def __init__(self, name, gpu):
        super().__init__(name)
        self._gpu = gpu

    def record_event(self):
        event = Event(self.clock)
        vars(event).update(gpu=self._gpu, stream=self, step=self._gpu.step, is_awaited=False)
        return event


class FakeGpu(fake_cuda.FakeCuda):
    """
    Attributes:
        waits: Since `next_step()`: each thread that has waited, with what for and where.
        launches: Likewise, the name of each operator and kernel.
        transfers: Likewise, the direction, stream and bytes of each copy.
    """

    def __init__(self):
        super().__init__()
        self.streams = [main := Stream("main", self)]
        self.main, self.step = main, 0
        self.waits, self.launches, self.transfers = [], [], []
        self._numbers, self._pinned = weakref.WeakKeyDictionary(), weakref.WeakSet()
        self._downloads, self._uploads = [], []

    def next_step(self):
        self._end_uploads(lambda stream, time: True)
        self.step += 1
        self.waits, self.launches, self.transfers = [], [], []

    def waits_of_main_thread(self):
        return [what for thread, what in self.waits if thread is threading.main_thread()]

    def Stream(self, device, priority):
        self.streams.append(Stream(f"lane {len(self.streams)}", self))
        return self.streams[-1]

    def recorder(self):
        return _Operators(self)

    def note_wait(self, what):
        frames = (f for f in traceback.extract_stack() if "torch" not in f.filename.split("/"))
        *_, caller = (frame for frame in frames if frame.filename != __file__)
        self.waits.append(
            (threading.current_thread(), f"{what}, at {caller.filename}:{caller.lineno}")
        )

    def host_is_after(self, event):
        with self._lock:
            for stream in self.streams:
                stream.wait_event(event)
            self._end_uploads(lambda stream, time: event.get(stream, -1) >= time)
            for download in self._downloads.copy():
                stream, time, target, values = download
                if event.get(stream, -1) >= time:
                    self._downloads = [each for each in self._downloads if each is not download]
                    np.copyto(target, values)

    def _end_uploads(self, is_over):
        with self._lock:
            ended = [each for each in self._uploads if is_over(*each[:2])]
            self._uploads = [each for each in self._uploads if not is_over(*each[:2])]
        for stream, _, source, values in ended:
            if (source != values).any():
                self.violations.append(f"pinned memory changed under a copy on {stream.name}")

    def _block(self, what):
        self.note_wait(what)
        self.host_is_after(self.current_stream().record_event())

    @contextlib.contextmanager
    def installed(self):
        def on_gpu(make):
            def made(*args, device=None, **options):
                if device is None or torch.device(device) != GPU:
                    return make(*args, device=device, **options)
                needs_grad = options.pop("requires_grad", False)
                return make(*args, **options).to(GPU).requires_grad_(needs_grad)

            return made

        def pin_memory(tensor):
            assert tensor.is_cpu, "only host memory can be pinned"
            return tensor if self._is_pinned(tensor) else self._pin(tensor.clone())

        def data_ptr(tensor, own=torch.Tensor.data_ptr):
            if not tensor.is_meta:
                return own(tensor)
            if ".kernels.triton" in inspect.currentframe().f_back.f_globals["__name__"]:
                vars(self._local).setdefault("addressed", []).append(tensor)  # for the next kernel
            with _plain():
                return own(self._on_cpu(tensor))

        def record_stream(tensor, stream):
            assert tensor.is_meta, "only device memory belongs to a stream"
            self._memory(tensor).recorded.add(stream)

        def autocast_of(own):
            return lambda device="cuda": own("cuda" if device == "meta" else device)

        def autocast(device_type, *args, own=torch.autocast, **options):
            return own("cpu" if device_type == "meta" else device_type, *args, **options)

        patches = [
            (torch, "autocast", autocast),
            (devices, "cuda_api", lambda device: self if device == GPU else None),
            (triton_support, "start", self._start_kernel),
            (torch, "tensor", on_gpu(torch.tensor)),
            (torch, "as_tensor", on_gpu(torch.as_tensor)),
            (torch, "is_autocast_enabled", autocast_of(torch.is_autocast_enabled)),
            (torch, "get_autocast_dtype", autocast_of(torch.get_autocast_dtype)),
            (torch.Tensor, "pin_memory", pin_memory),
            (torch.Tensor, "data_ptr", data_ptr),
            (torch.Tensor, "record_stream", record_stream),
        ]
        with contextlib.ExitStack() as scope:
            for patch in patches:
                scope.enter_context(mock.patch.object(*patch))
            fused = "torch.optim.optimizer._get_fused_kernels_supported_devices"
            scope.enter_context(mock.patch(fused, lambda: ["cpu", "meta"]))
            # It would take tensors on "meta" for ones that have no memory yet.
            loader = "torch.distributed.checkpoint.default_planner._init_state_dict"
            scope.enter_context(mock.patch(loader))
            scope.enter_context(self.recorder())
            yield self
            self._end_uploads(lambda stream, time: True)

    def _pin(self, tensor):
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def _is_pinned(self, tensor):
        return tensor.untyped_storage() in self._pinned

    def _on_cpu(self, value):
        """Return a view of a device tensor's numbers."""
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_meta):
            return value
        numbers, place = self._numbers[value.untyped_storage()], value.storage_offset()
        return torch.empty(0, dtype=value.dtype).set_(numbers, place, value.shape, value.stride())

    def _on_gpu(self, value):
        """Return a device tensor whose numbers are those of a new tensor."""
        if not isinstance(value, torch.Tensor):
            return value
        numbers, place = value.untyped_storage(), value.storage_offset()
        memory = torch.UntypedStorage(numbers.nbytes(), device=GPU)
        result = torch.empty(0, dtype=value.dtype, device=GPU)
        result.set_(memory, place, value.shape, value.stride())
        self._numbers[result.untyped_storage()] = numbers
        return result

    def _start_kernel(self, kernel, programs, arguments, constants):
        tables, self._local.addressed = getattr(self._local, "addressed", []), []
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), "a kernel has got host memory"
        with _plain(), self._lock, np.errstate(all="ignore"):
            interpreter.speed_up()
            if kernel.__name__ == "_sum_pieces":
                _check_alignment(*map(self._on_cpu, arguments[:7]), constants)
            before = [_bytes(self._on_cpu(tensor)).copy() for tensor in tensors + tables]
            kernel[(programs,)](*map(self._on_cpu, arguments), **constants)
            pairs = zip(tensors + tables, before, strict=True)
            written = [t for t, old in pairs if (_bytes(self._on_cpu(t)) != old).any()]
        self.launches.append(kernel.__name__)
        self.run(kernel.__name__, [t for t in tensors + tables if t.numel()], written, [])

    def _copy(self, target, source, non_blocking):
        """Copy between the host and the device."""
        device_side, host_side = (target, source) if target.is_meta else (source, target)
        stream, direction = self.current_stream(), "up" if target.is_meta else "down"
        self.run(f"a copy {direction}", [device_side], [target] * target.is_meta, [])
        self._on_cpu(target).copy_(self._on_cpu(source))
        self.transfers.append((direction, stream.name, target.nbytes))
        if not (non_blocking and self._is_pinned(host_side)) and target.numel():
            self._block(f"a blocking copy {direction}")
        elif target.is_cpu and target.numel():
            place = _bytes(target)
            with self._lock:
                self._downloads.append((stream, stream.clock[stream], place, place.copy()))
                place[:] = 0xFF
        elif target.numel():
            place = _bytes(source)
            with self._lock:
                self._uploads.append((stream, stream.clock[stream], place, place.copy()))
        return target

    def dispatch(self, operator, args, kwargs):
        name, device = operator.overloadpacket.__name__, kwargs.get("device")
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in given):
            with self.recorder():  # without autograd, `to` and the like arrive in one piece
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if kwargs.get("pin_memory"):
            return self._pin(operator(*args, **{**kwargs, "pin_memory": False}))
        if not (device == GPU or any(tensor.is_meta for tensor in given)) or operator.is_view:
            return operator(*args, **kwargs)
        if name == "_to_copy" and device not in (None, args[0].device):
            target = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="cpu")
            if device == GPU:
                self.run("an allocation", [], [], [target := self._on_gpu(target)])
            elif kwargs.get("non_blocking"):
                self._pin(target)
            return self._copy(target, args[0], kwargs.get("non_blocking"))
        if name == "copy_" and args[0].device != args[1].device:
            return self._copy(args[0], args[1], args[2:] == (True,))
        self._check(operator, name, args, kwargs, given)
        own_args, own_kwargs = tree_map(self._on_cpu, (args, kwargs))
        inputs = [each for each in tree_leaves((own_args, own_kwargs)) if torch.is_tensor(each)]
        originals = dict(zip(map(id, inputs), given, strict=True))
        result = operator(*own_args, **own_kwargs)
        if device is None or device == GPU:
            result = tree_map(
                lambda t: originals[id(t)] if id(t) in originals else self._on_gpu(t), result
            )
        if "empty" not in name:
            self.launches.append(name)
        schema = operator._schema.arguments
        by_name = {**{slot.name: arg for slot, arg in zip(schema, args, strict=False)}, **kwargs}
        written = [by_name.get(s.name) for s in schema if s.alias_info and s.alias_info.is_write]
        reads = [] if name.startswith("new_") or name.endswith("_like") else given
        self.run(name, *map(_on_device, (reads, written, result)))
        if name in _SIZED_BY_VALUES | _READ_VALUES:
            self._block(name)
        return result

    def _check(self, operator, name, args, kwargs, given):
        is_indexing = name in ("index", "index_put", "index_put_")
        if is_indexing and args[0].is_meta:
            if any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1]):
                self._block("indexing by a mask or from the host")
        elif kwargs.get("device") is None and any(t.is_cpu and t.dim() for t in given):
            raise RuntimeError(f"{operator} has got tensors on the host and on the GPU")
        if name == "repeat_interleave" and kwargs.get("output_size") is None:
            self._block(name)


def _check_alignment(keys, sources, scales, lengths, grad, pieces, tables, constants):
    """The interpreter takes any address, where a GPU's loads of 16 bytes would fail."""
    is_served = tables[keys[keys >= 0] >> constants["ROW_BITS"], 0] == constants["DIM"]
    assert not (sources[keys >= 0][is_served] % constants["ALIGN"]).any(), "misaligned address"


def _on_device(value):
    return [
        t for t in tree_leaves(value) if isinstance(t, torch.Tensor) and t.is_meta and t.numel()
    ]


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _plain():
    return torch.utils._python_dispatch._disable_current_modes()


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self._gpu.dispatch(operator, args, kwargs or {})


def either_gpu(request):
    """The body of a fixture whose parameter is "cuda" or "stand-in". Yields the device."""
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    with stand_in() as gpu:
        yield GPU
    assert gpu.violations == []


def stand_in():
    pytest.importorskip("triton")
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton compiles for a real GPU here")
    return FakeGpu().installed()
