"""On the path of the tests' commands. Collecting torch's objects takes 40% of a short run."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
