"""Turning a user's mistake into a short message and an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from ..common.launcher import Terminated, sigterm
from ..trainer.integration import (
    STANDARD_OUTPUT,
    UserError,
    describe_mistake,
    is_mistake,
    naming_file,
)

Command = Callable[[argparse.Namespace], None]
_SIGPIPE = 13  # Windows has no such signal


def reporting_mistakes(command: Command) -> Callable[[argparse.Namespace], int]:
    """Wrap a command, so that it returns an exit status and reports mistakes and signals."""

    def run(arguments: argparse.Namespace) -> int:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):  # a name that the terminal cannot show
                stream.reconfigure(errors="backslashreplace")
        with sigterm.handled():
            return _run(command, arguments)

    return run


def _run(command: Command, arguments: argparse.Namespace) -> int:
    try:
        command(arguments)
        with naming_file(STANDARD_OUTPUT):
            sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        _discard_standard_output()
        return 128 + _SIGPIPE
    except Exception as error:
        if not is_mistake(error):
            raise
        if isinstance(error, OSError) and error.filename == STANDARD_OUTPUT:
            _discard_standard_output()
        print(f"error: {describe_mistake(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Terminated as stop:
        sys.stderr.write(f"{stop}\n")  # in one piece, since under torchrun each rank says it
        return 128 + signal.SIGTERM
    return 0


def _discard_standard_output() -> None:
    """Python would try again to write the rest as it exits, and report that too."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


def check_writable(flag: str, target: str) -> None:
    """Refuse an output file that cannot be written, before the work that would fill it."""
    path = Path(target)
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise UserError(f"{flag}: cannot write {target}. Name a file in a folder that exists.")


def output_file(given: str | None) -> Path | None:
    """Return the checked file of `--out`, or None for standard output."""
    if given is None or given == "-":
        return None
    check_writable("--out", given)
    return Path(given)
