"""The `embedline` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

__all__ = ["main"]

_COMMANDS = {
    "train": ("embedline.cli.train", "train a model on clicks, ratings or events"),
    "predict": ("embedline.cli.predict", "score a file with a trained model"),
    "recommend": ("embedline.cli.recommend", "list each user's best items with a trained model"),
    "export": ("embedline.cli.export", "write a trained model for serving without Embedline"),
    "bench": ("embedline.bench.command", "compare the pipelines' speed and memory"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `embedline` command in this process.

    Args:
        argv: The arguments after `embedline`. By default they are this process's own.

    Returns:
        The exit status: 0 for success, 1 if a benchmark's check has failed, 2 for a mistake that
        was reported on standard error, or 128 plus the number of a signal that stopped it.

    Raises:
        SystemExit: For `--help`, `--version`, or arguments that do not parse.

    Example:
        >>> main(["train", "clicks.csv", "--out", "run"])
        0
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv == ["bench"]:
        argv.append("--tour")
    parser = argparse.ArgumentParser(
        prog="embedline", description="Train pipelines for recommendation models."
    )
    parser.add_argument("--version", action="version", version=metadata.version("embedline"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose)
        if name in argv[:1]:  # only then, since most of them import torch
            importlib.import_module(module).configure(command)
            arguments = command.parse_intermixed_args(argv[1:])
            status: int = arguments.run(arguments)
            return status
    parser.parse_args(argv)
    return 2
