"""What the tests' fork server imports, so that no rank or forked command has to.

It also trains, which loads the compiled kernels and all that is imported at first use.
"""

import contextlib
import gc
import importlib
import io
import tempfile
import traceback

import torch

from tests.support.forking import HAS_GPU_DRIVER

_MODULES = """pytest torch._dynamo torch.distributed.run torch.distributed.fsdp torchrec
torchrec.distributed.planner torchrec.distributed.train_pipeline torchrec.models.dlrm
embedline.trainer embedline.bench.measuring.worker embedline.cli.train tqdm
torch.distributed.optim embedline.bench.command embedline.models.parallel.planner"""


def _train_once():
    import pyarrow

    from embedline.cli import main
    from tests.support.logs import clicks

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        clicks(60).to_csv(f"{folder}/log.csv", index=False)
        flags = "--epochs=1", "--device=cpu", f"--out={folder}/run"
        pyarrow.enable_signal_handlers(False)  # their thread and its pipe would break in forks
        try:
            assert main(["train", f"{folder}/log.csv", *flags]) == 0
        finally:
            pyarrow.enable_signal_handlers(True)


def train_a_dlrm(placement="device", folder=None):
    """The trainer's model needs other kernels than the benchmark's and most tests' models do."""
    from tests.support import loops, tables

    model, optimizer = tables.build(tables.placed(placement, folder))
    loops.plain_loop(model, optimizer, tables.make_batches())
    model.embeddings.close()


gc.disable()
torch.set_num_threads(1)  # a fork of a process that has an OpenMP team hangs
for name in _MODULES.split():
    with contextlib.suppress(ImportError):  # the GPU check runs without most of them
        importlib.import_module(name)
for train in () if HAS_GPU_DRIVER else (_train_once, train_a_dlrm):
    try:
        with torch.random.fork_rng(devices=[]):
            train()
    except ImportError:
        pass
    except Exception:  # its own tests report it; the others need not fail too
        traceback.print_exc()
gc.freeze()
gc.enable()
