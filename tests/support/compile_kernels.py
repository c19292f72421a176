"""Fills Numba's cache with the kernels that the first tests need, or each worker compiles them."""

import tempfile

from tests.support import preload

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        preload.train_a_dlrm(("disk", "cached", "device"), folder)
