"""The GPU check: the machine, the `gpu` tests, the kernels and the benchmark, in one report.

Each step runs in processes of its own, under a deadline. This process never imports torch.
"""

import argparse
import datetime
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...common.launcher.commands import ProcessEnd, run_until
from .marked_tests import GOOD_OUTCOMES, GpuTests
from .sizes import workload_for
from .summary import render

FORMAT_VERSION = 2
_CHECKOUT = Path(__file__).resolve().parents[2]
# The shares of the time by which these steps end, so that a hang leaves some for the next.
# The tests have the most, since they compile nearly all variants of the kernels.
_MACHINE_SHARE, _TESTS_SHARE, _KERNELS_SHARE = 0.2, 0.6, 0.75
_KERNELS = "embedline.bench.gpu.kernels"
_BENCHMARK = "--workload=gpu --embedding-bag --compare-freeing --rounds=3"


def _seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Run the `gpu` tests, measure the kernels and pipelines, and write one report.",
        allow_abbrev=False,
    )
    # fmt: off
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-check.json"), metavar="FILE",
        help="the report (%(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda",
        help="cpu tries the check itself, and says nothing about a GPU")
    add("--timeout", type=_seconds, default=450, metavar="SECONDS",
        help="for the whole check (%(default)s)")
    add("--test-timeout", type=_seconds, default=90, metavar="SECONDS",
        help="for one test (%(default)s)")
    # fmt: on
    return parser.parse_args(argv)


class Check:
    """One run of the check. Each step adds to the report in `--out`."""

    def __init__(self, arguments: argparse.Namespace, root: Path, scratch: Path) -> None:
        self._arguments, self._root, self._scratch = arguments, root, scratch
        self._start = time.monotonic()
        self._started_at = datetime.datetime.now(datetime.timezone.utc).isoformat("T", "seconds")
        self._environment = _environment(scratch, arguments.device)
        self._tests = GpuTests(root, arguments.device, self._environment, arguments.test_timeout)
        self._problems: list[str] = []
        self._commit: str | None = None
        self._machine: dict[str, Any] | None = None
        self._kernels: dict[str, Any] | None = None
        self._benchmark: dict[str, Any] | None = None

    def run(self) -> int:
        """Return the exit status. The report is written after each step, in case of a kill."""
        try:
            self._write(is_finished=False)
            self._find_commit()
            if not self._describe_machine():
                return 2
            self._write(is_finished=False)
            print("Running the gpu tests.", file=sys.stderr)
            self._tests.run(self._deadline(_TESTS_SHARE))
            self._write(is_finished=False)
            print("Measuring the kernels.", file=sys.stderr)
            self._measure_kernels()
            self._write(is_finished=False)
            print("Running the benchmark.", file=sys.stderr)
            self._run_benchmark()
        except KeyboardInterrupt:
            self._problems.append("The check was interrupted.")
            return 130
        finally:
            report = self._write(is_finished=True)
            print(f"{render(report)}\nThe report is in {self._arguments.out}.")
        return 0 if report["ok"] else 1

    def _deadline(self, share: float) -> float:
        return float(self._start + share * self._arguments.timeout)

    def _run(self, share: float, *command: str) -> ProcessEnd:
        return run_until(lambda: self._deadline(share), command, self._root, self._environment)

    def _find_commit(self) -> None:
        if not (self._root / ".git").exists():  # git would answer for a folder above
            return
        command = "git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
        try:
            end = self._run(_MACHINE_SHARE, *command)
        except OSError:  # there is no git
            return
        self._commit = end.output.strip() if end.status == 0 else None

    def _describe_machine(self) -> bool:
        """Return whether it is worth going on."""
        path = self._scratch / "machine.json"
        module = "embedline.bench.gpu.machine"
        end = self._run(_MACHINE_SHARE, sys.executable, "-m", module, str(path))
        if end.status != 0:
            self._problems.append(f"Cannot describe the machine. {end}")
            return True
        self._machine = machine = json.loads(path.read_text())
        if self._arguments.device == "cuda" and not machine["gpus"]:
            self._problems.append(
                f"There is no GPU that torch {machine['packages']['torch']} can use, so nothing "
                "was checked. Check the driver and CUDA_VISIBLE_DEVICES, or pass --device cpu to "
                f"try the check itself.\n{end.output}".rstrip()
            )
            return False
        if self._arguments.device == "cuda" and "triton" not in machine["packages"]:
            self._problems.append(
                f"{sys.executable} cannot import Triton, which the GPU's kernels need, so nothing "
                f"was checked. Install the version that torch {machine['packages']['torch']} "
                f"names.\n{end.output}".rstrip()
            )
            return False
        return True

    def _measure_kernels(self) -> None:
        path, device = self._scratch / "kernels.json", self._arguments.device
        sizes = workload_for(device, self._machine)
        numbers = map(str, (sizes.tables, sizes.rows, sizes.dim, sizes.batch_size))
        end = self._run(_KERNELS_SHARE, sys.executable, "-m", _KERNELS, str(path), device, *numbers)
        if path.exists():
            self._kernels = kernels = json.loads(path.read_text())
            if not all(each["ok"] for each in kernels["checks"]):
                self._problems.append("The kernels' results differ from plain torch's.")
        if end.status != 0 or not self._kernels:
            self._problems.append(f"Measuring the kernels failed. {end}")

    def _run_benchmark(self) -> None:
        path, device = self._scratch / "benchmark.json", self._arguments.device
        sizes = workload_for(device, self._machine)
        packages = self._machine["packages"] if self._machine else {}
        has_peers = "torchrec" in packages and (device == "cpu" or "fbgemm-gpu" in packages)
        flags = [
            *_BENCHMARK.split(),
            *(["--own-stack"] if has_peers else ["--model=dlrm", "--no-peers"]),
            *(["--steps=3", "--rounds=1"] if device == "cpu" else []),
            f"--device={device}", f"--tables={sizes.tables}", f"--rows={sizes.rows}",
            f"--dim={sizes.dim}", f"--batch-size={sizes.batch_size}",
            f"--top-mlp={','.join(map(str, sizes.top_mlp))}",
        ]  # fmt: skip
        end = self._run(1, sys.executable, "bench/pipeline_bench.py", *flags, f"--json={path}")
        if end.status in (0, 1) and path.exists():
            self._benchmark = json.loads(path.read_text())
        if end.status != 0:
            self._problems.append(f"The benchmark failed. {end}")

    def _write(self, is_finished: bool) -> dict[str, Any]:
        tests = list(self._tests.results.values())
        problems = [*self._tests.problems, *self._problems]
        problems += [] if is_finished else ["The check did not finish."]
        outcomes = {test["outcome"] for test in tests}
        has_passed = "passed" in outcomes and outcomes <= set(GOOD_OUTCOMES)
        report = {
            "format_version": FORMAT_VERSION,
            "ok": has_passed and not problems and bool(self._benchmark and self._benchmark["ok"]),
            "device": self._arguments.device,
            "commit": self._commit,
            "started_at": self._started_at,
            "seconds": time.monotonic() - self._start,
            "machine": self._machine,
            "problems": problems,
            "tests": tests,
            "kernels": self._kernels,
            "benchmark": self._benchmark,
        }
        self._arguments.out.write_text(json.dumps(report, indent=2) + "\n")
        return report


def _environment(scratch: Path, device: str) -> dict[str, str]:
    """Make `embedline` this checkout in every process, and shut out settings for other runs."""
    package = scratch / "path/embedline"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(f"__path__ = [{str(_CHECKOUT)!r}]\n", "utf-8")
    ignored = (
        "PYTEST_ADDOPTS",
        "PYTEST_PLUGINS",
        "RANK",
        "EMBEDLINE_GPU_KERNELS",
        "TRITON_INTERPRET",
    )
    return {
        **{name: value for name, value in os.environ.items() if name not in ignored},
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(package.parent), os.getenv("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),  # a step that is killed cannot remove its files
    }


def main(argv: Sequence[str] | None = None, root: Path = _CHECKOUT) -> int:
    """Check the `tests` and `bench` folders of `root`. Return 0, 1, or 2 if nothing could run."""
    arguments = _parse(argv)
    try:
        if not hasattr(os, "killpg"):
            raise OSError("The check needs process groups, which this system lacks. Use Linux.")
        if not (root / "tests").is_dir():
            raise OSError(f"There is no {root / 'tests'}. Run the check from a checkout.")
        arguments.out.open("a").close()
    except OSError as error:
        reason = f"--out: cannot write {arguments.out}: {error.strerror}." if error.errno else error
        print(f"error: {reason}", file=sys.stderr)
        return 2
    # The steps are in sessions of their own, so only this process can pass a signal on.
    stopping = signal.SIGTERM, signal.SIGHUP
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in stopping
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        with tempfile.TemporaryDirectory(
            prefix="gpu-check-", ignore_cleanup_errors=True
        ) as scratch:
            return Check(arguments, root, Path(scratch)).run()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
