"""The command line of `embedline export`."""

import argparse
import sys
from pathlib import Path

from ..trainer.integration import PARTS, UserError, export, silence_warnings
from .mistakes import reporting_mistakes
from .run_flags import add_run_flags, given_options

_FROM_TRAIN = ("imports", "table_dir")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `embedline export` to `parser`, and set `run` as the function to call."""
    parser.description = (
        "Write a trained model as a torch.export program and an ONNX file, with its vocabulary, "
        "its scaling and its tables' vectors. None of them needs Embedline."
    )
    parser.allow_abbrev = False
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the --out of a run, or its best/ or last/")
    add("--out", metavar="DIR", required=True, help="a new or empty folder")
    add("--overwrite", action="store_true", help="replace the export in --out")
    add("--parts", metavar="A,B", default=",".join(PARTS), help="default: %(default)s")
    add(
        "--files", metavar="FILE", action="append", default=[],
        help="the training files of a run that stores no vocabulary; may be repeated",
    )  # fmt: skip
    add_run_flags(parser, _FROM_TRAIN)


@reporting_mistakes
def run(arguments: argparse.Namespace) -> None:
    parts = [part.strip() for part in arguments.parts.split(",")]
    for part in (part for part in parts if part not in PARTS):
        raise UserError(f"--parts takes some of {', '.join(PARTS)}, not {part!r}.")
    silence_warnings()
    names = export(
        Path(arguments.checkpoint),
        Path(arguments.out),
        parts=parts,
        files=arguments.files,
        overwrite=arguments.overwrite,
        given=given_options(arguments, _FROM_TRAIN),
        say=lambda line: print(line, file=sys.stderr),
    )
    print(f"wrote {', '.join(names)} to {arguments.out}", file=sys.stderr)
