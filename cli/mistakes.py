"""Turning a user's mistake into a short message and an exit status."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from embedline.trainer.launch import is_mistake, message
from embedline.trainer.settings import UserError

Command = Callable[[argparse.Namespace], None]


def reported(command: Command) -> Callable[[argparse.Namespace], int]:
    def run(arguments: argparse.Namespace) -> int:
        with contextlib.ExitStack() as scope:
            for stream in (sys.stdout, sys.stderr):
                if hasattr(stream, "reconfigure"):  # a name that the terminal cannot show
                    stream.reconfigure(errors="backslashreplace")
            if threading.current_thread() is threading.main_thread():
                # A SIGTERM then unwinds the stack, which ends the ranks and removes their files.
                before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                scope.callback(signal.signal, signal.SIGTERM, before)
            return _run(command, arguments)

    return run


def _run(command: Command, arguments: argparse.Namespace) -> int:
    try:
        command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not is_mistake(error):
            raise
        print(f"error: {message(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def check_writable(flag: str, target: str) -> None:
    """Fail before the work, not after it."""
    path = Path(target)
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise UserError(f"{flag}: cannot write {target}. Name a file in a folder that exists.")
