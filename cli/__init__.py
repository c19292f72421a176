"""The `embedline` command."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from embedline.bench import command as bench

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="embedline", description="Train pipelines for recommendation models."
    )
    parser.add_argument("--version", action="version", version=metadata.version("embedline"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench.configure(commands.add_parser("bench", help="compare the pipelines' speed and memory"))
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
