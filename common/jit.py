"""What Numba kernels need below Python: addresses, cache hints, a shared counter and threads."""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compat.native_library import torch_library
from .compat.numba_cache import enable_cache

_CACHE_LINE = 64
_GRAIN = 1 << 19
"""About how many floats a kernel must touch to repay the start of more threads."""
_Member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_this_thread = threading.local()


def has_jit() -> bool:
    """Return whether Numba compiles. NUMBA_DISABLE_JIT turns that off."""
    return not numba.config.DISABLE_JIT


def require_jit(what: str) -> None:
    """Raise RuntimeError, naming `what`, if Numba is off: Python cannot run on raw addresses."""
    if not has_jit():
        raise RuntimeError(
            f"{what} cannot run without Numba's compiler, which NUMBA_DISABLE_JIT turns off. "
            "Unset that variable."
        )


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function at its first call, and cache it on disk. It runs without the GIL."""
    if not has_jit():
        return lambda *arguments: require_jit(f"The kernels of {function.__module__}")
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    enable_cache(compiled)
    return compiled


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` whose sums the compiler may reorder, so that they vectorise."""
    return kernel(function, fastmath={"reassoc", "contract"})


def inline(function: Callable[..., Any]) -> Any:
    """Mark a helper that is compiled into each kernel that calls it."""
    return numba.njit(inline="always", error_model="numpy")(function)


@intrinsic
def _float_pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic
def _half_pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint16)(types.int64), generate


@intrinsic
def _prefetch_line(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(hint, [pointer, word(0), word(3), word(1)])  # read, keep, data
        return context.get_dummy_value()

    return types.void(types.int64), generate


@intrinsic
def take_turn(typing: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return its value before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


@inline
def floats(address: int, first: int, count: int) -> Any:
    """View `count` floats, from the `first`-th after `address`."""
    return numba.carray(_float_pointer(address + 4 * first), count)


@inline
def halves(address: int, first: int, count: int) -> Any:
    """Like `floats`, for values of 16 bits."""
    return numba.carray(_half_pointer(address + 2 * first), count)


@inline
def prefetch_bytes(address: int, size: int) -> None:
    """Ask the processor to load these bytes into its cache."""
    for line in range(address, address + size, _CACHE_LINE):
        _prefetch_line(line)


@inline
def prefetch(address: int, first: int, count: int) -> None:
    """The same, for what `floats` would view."""
    prefetch_bytes(address + 4 * first, 4 * count)


def claim_a_core() -> None:
    """Tell OpenMP that this thread is busy too, by giving it a team of its own.

    While OpenMP counts no more threads than cores, torch's threads spin between operators, and
    take half of the core that this thread needs.
    """
    if not hasattr(_this_thread, "has_team"):
        _this_thread.has_team = True
        torch.ones(1 << 17, device="cpu")  # large enough to run in parallel


def threads_for(work: int) -> int:
    """Return the threads for a kernel that touches `work` floats.

    It is all of torch's or one, since OpenMP restarts threads whenever a team changes its size.
    """
    return torch.get_num_threads() if work >= _GRAIN else 1


@functools.cache
def _openmp() -> tuple[Any, Any] | None:
    """Return the calls that start and join a team, in the library that torch has loaded."""
    library = torch_library()
    if not hasattr(library, "GOMP_parallel_start"):
        return None
    library.GOMP_parallel_start.argtypes = _Member, ctypes.c_void_p, ctypes.c_uint
    return library.GOMP_parallel_start, library.GOMP_parallel_end


def run(function: Any, threads: int, *arguments: Any) -> None:
    """Run `function(counter, *arguments)` on each thread. They share out work with `take_turn`.

    It uses torch's OpenMP threads. Those spin after each operator, and would hold up any others.
    """
    counter, errors = np.zeros(1, np.int64), []
    if threads == 1:
        return function(counter, *arguments)

    def help_out(_: Any = None) -> None:
        try:
            function(counter, *arguments)
        except BaseException as error:
            errors.append(error)

    if calls := _openmp():
        (start, join), member = calls, _Member(help_out)
        try:
            start(member, None, threads)
            function(counter, *arguments)
        finally:
            join()
    else:
        with ThreadPoolExecutor(threads - 1, "embedline-kernel") as pool:
            for _ in range(1, threads):
                pool.submit(help_out)
            function(counter, *arguments)
    if errors:
        raise errors[0]
