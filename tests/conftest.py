import gc
import signal
from pathlib import Path

import pytest
import torch

from tests.support.ranks import Ranks

pytest.register_assert_rewrite("tests.support.loops")


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
    gc.freeze()  # later collections pass over the libraries' objects


@pytest.fixture(scope="session")
def one_rank():
    with Ranks(1) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def two_ranks():
    with Ranks(2) as ranks:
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
