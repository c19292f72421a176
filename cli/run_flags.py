"""The flags of `embedline train` that a command on a trained run takes too."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..trainer.integration import OPTIONS, flag, parse_option


def add_run_flags(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    for name in names:
        option = OPTIONS[name]
        if isinstance(option["default"], bool):
            parser.add_argument(
                flag(name), action=argparse.BooleanOptionalAction, help=option["help"]
            )
            continue
        action = "append" if option.get("repeats") else "store"
        parser.add_argument(
            flag(name), dest=name, action=action, metavar=option["metavar"], help=option["help"]
        )


def given_options(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Return the checked value of each of these flags that was given."""
    flags = {name: getattr(arguments, name) for name in names}
    return {name: parse_option(name, v, flag(name)) for name, v in flags.items() if v is not None}
