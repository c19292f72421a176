"""The command line of `embedline predict`."""

import argparse
import sys
from pathlib import Path

from ..trainer.integration import choose_device, predict, silence_warnings
from .mistakes import output_file, reporting_mistakes
from .run_flags import add_run_flags, given_options

_FROM_TRAIN = ("imports", "encoding", "decimal", "separator", "table_dir", "device")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `embedline predict` to `parser`, and set `run` as the function to call."""
    parser.description = "Write a CSV with a score for each row of the files, in their order."
    parser.allow_abbrev = False
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the --out of a run, or its best/ or last/")
    add(
        "files", nargs="+", metavar="FILE", help="with the training's columns; labels may be absent"
    )
    add("--out", metavar="CSV", help="default: standard output")
    add("--keep", metavar="A,B", default="", help="columns to copy beside the scores")
    add_run_flags(parser, _FROM_TRAIN)


@reporting_mistakes
def run(arguments: argparse.Namespace) -> None:
    given = given_options(arguments, _FROM_TRAIN)
    out = output_file(arguments.out)
    silence_warnings()
    rows = predict(
        Path(arguments.checkpoint),
        arguments.files,
        out=out,
        keep=[name.strip() for name in arguments.keep.split(",") if name.strip()],
        device=choose_device(given.get("device", "auto")),
        given=given,
    )
    if out:
        print(f"wrote {rows:,} scores to {out}", file=sys.stderr)
