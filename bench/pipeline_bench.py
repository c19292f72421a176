"""Compare the pipelines' speed and memory: `python bench/pipeline_bench.py --help`."""

import argparse
import importlib.util
import os
import sys
import types
from pathlib import Path


def use_this_checkout() -> None:
    """Let the script run without installing the package, and never on another copy of it."""
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry or os.curdir).resolve() != folder]
    package = types.ModuleType("embedline")
    package.__path__ = [str(folder.parent)]
    sys.modules["embedline"] = package


def main() -> int:
    if missing := [
        name for name in ("torch", "numba", "numpy") if not importlib.util.find_spec(name)
    ]:
        sys.exit(
            f"error: this Python lacks {', '.join(missing)}. Run `make bench`, which builds an "
            "environment, or activate the one that it built: `. .venv/bin/activate`."
        )
    from embedline.bench import command

    parser = argparse.ArgumentParser()
    command.configure(parser)
    return command.run(parser.parse_args(sys.argv[1:] or ["--tour"]))


if __name__ == "__main__":
    use_this_checkout()
    sys.exit(main())
