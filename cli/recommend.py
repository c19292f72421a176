"""The command line of `embedline recommend`."""

import argparse
import sys
from pathlib import Path

from ..trainer.integration import UserError, choose_device, recommend, silence_warnings
from .mistakes import output_file, reporting_mistakes
from .run_flags import add_run_flags, given_options

_FROM_TRAIN = (
    "user", "item", "time", "keep_seen", "encoding", "decimal", "separator", "table_dir", "device",
)  # fmt: skip


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `embedline recommend` to `parser`, and set `run` as the function to call."""
    parser.description = "Write a CSV of each user's best items: user, rank, item and score."
    parser.allow_abbrev = False
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the --out of a run, or its best/ or last/")
    add("files", nargs="*", metavar="FILE", help="new histories (default: the training's users)")
    add("--top", metavar="N", type=int, default=10, help="items a user (default: %(default)s)")
    add("--out", metavar="CSV", help="default: standard output")
    add_run_flags(parser, _FROM_TRAIN)


@reporting_mistakes
def run(arguments: argparse.Namespace) -> None:
    given = given_options(arguments, _FROM_TRAIN)
    if arguments.top < 1:
        raise UserError(f"--top must be 1 or more, not {arguments.top}.")
    for role in () if arguments.files else sorted({"user", "item", "time"} & given.keys()):
        raise UserError(
            f"--{role} names a column of a FILE of histories. Add one, or leave it out."
        )
    out = output_file(arguments.out)
    silence_warnings()
    users = recommend(
        Path(arguments.checkpoint),
        arguments.files,
        top=arguments.top,
        out=out,
        device=choose_device(given.get("device", "auto")),
        given=given,
        say=lambda line: print(line, file=sys.stderr),
    )
    if out:
        print(f"wrote the items of {users:,} users to {out}", file=sys.stderr)
