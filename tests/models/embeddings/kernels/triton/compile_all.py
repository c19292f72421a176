"""Compiles every variant of the kernels for two GPUs, and prints what each uses as JSON.

Run it as `compile_all.py 80,90 128,10`, with the architectures and the tables' widths. It needs a
process of its own, since Triton either interprets or compiles.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from embedline.models import TableOptimizer, triton_support
from embedline.models.dense.interaction import VectorLayout
from embedline.models.dense.triton_interaction import TritonDotInteraction
from embedline.models.embeddings.config import TableShape
from embedline.models.embeddings.kernels.triton import backward, forward, ids
from embedline.models.embeddings.optimizers import UPDATE_RULES

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def use_tables(dim, rows, batch_size, lr):
    layout, shapes = np.array([[0, 0, batch_size, 0, 0]]), [TableShape("a", rows, dim)]
    values, offsets = torch.zeros(batch_size).long(), torch.arange(batch_size + 1)
    bags = ids.DeviceBags(shapes, layout, values, offsets, (batch_size, dim))
    is_bad, weight, grad = torch.zeros(1).int(), torch.zeros(1, dim), torch.zeros(batch_size, dim)
    entries = ids.sort_entries(ids.check_and_index(bags, None, is_bad), is_bad)
    forward.pool(bags, entries.scales, [weight])
    forward.weight_gradients(bags, [weight], grad)
    if dim % 4 == 0:
        backward.store_gradients(entries, grad, [weight])
        backward.gradient_norms(entries, grad, [dim])
    for name in UPDATE_RULES if dim % 4 == 0 else ["adam"]:  # an odd width changes only the loads
        target = backward.Target(weight, weight)
        backward.update_rows(entries, grad, [dim], [target], TableOptimizer(name, lr))


def use_interaction(vectors, dim, batch_size):
    joined = torch.zeros(batch_size, vectors * dim, requires_grad=True)
    places = [(0, at * dim, vectors * dim) for at in range(vectors)]
    TritonDotInteraction.apply(VectorLayout(batch_size, dim, places), joined).sum().backward()


def variants(target, dims, batch_size=33, lr=0.1):
    """Return what Triton's own launcher would compile, by the key of its cache."""
    backend, found = make_backend(target), {}

    def note(kernel, programs, arguments, constants):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*arguments, **constants)
        options, *source = kernel._pack_args(backend, constants, bound, specialization, options)
        found[kernel.__name__, str(specialization), str(options)] = (
            ASTSource(kernel, *source),
            options,
            constants,
        )

    with mock.patch.object(triton_support, "start", note):
        for dim, rows in itertools.product(dims, (10, 2**35)):
            use_tables(dim, rows, batch_size, lr)
        for vectors, dim in zip(itertools.cycle((27, 32, 3)), dims):
            use_interaction(vectors, dim, batch_size)
    return found


def usage(target, source, options, constants):
    compiled = triton.compile(source, target, vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        text = subprocess.run(
            [CUOBJDUMP, "-res-usage", file.name], capture_output=True, text=True, check=True
        ).stdout
    numbers = {key: int(re.search(rf"\b{key}:(\d+)", text)[1]) for key in ("REG", "STACK", "LOCAL")}
    ptx = compiled.asm["ptx"]
    return {
        "kernel": source.name,
        **constants,
        **numbers,
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4", ptx)),
    }


def report_for(architecture, dims):
    target = GPUTarget("cuda", architecture, 32)
    found = variants(target, dims)
    others = {
        key
        for size, lr in ((1, 1), (64, 0), (4096, 0.5))
        for key in variants(target, dims, size, lr)
    }
    report = [usage(target, *each) for each in found.values()]
    return {"variants": report, "recompiled": [key[0] for key in others - found.keys()]}


if __name__ == "__main__":
    architectures, dims = ([int(each) for each in text.split(",")] for text in sys.argv[1:])
    print(json.dumps({each: report_for(each, dims) for each in architectures}))
