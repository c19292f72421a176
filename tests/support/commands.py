"""Running the project's commands as a user does."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # fmt: skip


def python(*arguments, cwd=ROOT, status=0, timeout=140, quick=True, **environment):
    """A test of what happens at exit passes `quick=False`, for Python's own collections."""
    if quick:
        folders = environment.get("PYTHONPATH"), str(ROOT / "tests/support/startup")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(arguments, status, stdout, stderr)
