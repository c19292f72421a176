import gc
import os
import signal
from pathlib import Path

import pytest
import torch

from embedline.bench.gpu.marked_tests import NEEDS_CUDA, marks_gpu_tests
from tests.support import pairwise
from tests.support.ranks import Ranks

pytest.register_assert_rewrite("tests.support.loops")


def pytest_addoption(parser, pluginmanager):
    parser.addoption(
        "--device", choices=("cuda", "cpu"), default="cuda", help="where the `gpu` tests run"
    )
    parser.addoption(
        "--all-cases", action="store_true", help="run the full product of each `pairwise` test"
    )
    if not pluginmanager.has_plugin("timeout"):  # the GPU check has deadlines of its own
        parser.addini("timeout", "for pytest-timeout, which is not loaded")


def pytest_configure(config):
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    config.addinivalue_line("markers", "pairwise: runs a sample with every pair of its parameters")
    if not config.pluginmanager.has_plugin("timeout"):
        config.addinivalue_line("markers", "timeout: for pytest-timeout, which is not loaded")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-cases"):
        left_out = pairwise.left_out(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        if {"one_rank", "two_ranks", "three_ranks", "four_ranks", "ranks"} & set(
            item.fixturenames
        ) or item.get_closest_marker("triton"):
            item.add_marker(pytest.mark.slow)
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    for path in {item.path for item in gpu_tests}:
        if not marks_gpu_tests(path):
            raise pytest.UsageError(
                f"The GPU check would miss {path}. Write pytest.mark.gpu in it."
            )
    for item in gpu_tests:
        if config.getoption("--device") == "cpu":
            if "device" not in item.fixturenames:
                item.add_marker(pytest.mark.skip(reason=NEEDS_CUDA))
        elif not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
    gc.freeze()  # later collections pass over the libraries' objects


@pytest.fixture
def device(request):
    """A `gpu` test that takes this also runs under `--device cpu`. The others skip there."""
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def one_rank():
    with Ranks(1) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def two_ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def three_ranks():
    with Ranks(3) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four_ranks():
    with Ranks(4) as ranks:
        yield ranks


@pytest.fixture(params=["one_rank", "two_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def criteo_file():
    path = Path(__file__).parents[2] / "shared/data/criteo/train_10k.tsv"
    if not path.exists():
        pytest.skip("the Criteo sample is not in ../shared/data")
    return path
