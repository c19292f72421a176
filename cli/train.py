"""The command line of `embedline train`."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from ..readers.integration import expand
from ..trainer.integration import (
    OPTIONS,
    Settings,
    UserError,
    by_task,
    flag,
    output,
    parse_option,
    read_toml,
    run_folder,
    run_on_ranks,
    train,
)
from .mistakes import check_writable, reporting_mistakes


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `embedline train` to `parser`, and set `run` as the function to call."""
    parser.description = (
        "Train a recommendation model on a click log, on ratings or on a log of events. Criteo and "
        "MovieLens files need no flags; for others, the columns' roles are inferred and printed. "
        "Unless they say otherwise, the defaults below are those of --task click."
    )
    parser.usage = "%(prog)s FILE... [options]"
    parser.allow_abbrev = False
    parser.set_defaults(run=run)
    parser.add_argument("--config", metavar="TOML", help="options from a file; flags override it")
    groups = {
        title: parser.add_argument_group(title)
        for title in dict.fromkeys(o["group"] for o in OPTIONS.values())
    }
    for name, option in OPTIONS.items():
        default, add = option["default"], groups[option["group"]].add_argument
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        has_default = shown not in (None, "", {}) and not isinstance(default, bool)
        text = option["help"] + f" (default: {shown})" * has_default
        if name == "files":
            add(name, nargs="*", metavar="FILE", help=text)
        elif name == "resume":
            add(
                flag(name),
                nargs="?",
                const=True,
                metavar="DIR",
                help=text + ", or with that in DIR",
            )
        elif name in ("linear", "fm", "batch_norm"):
            add(flag(name), action=argparse.BooleanOptionalAction, help=text)
        elif isinstance(default, bool):
            add(flag(name), action="store_const", const=True, help=text)
        else:
            action = "append" if option.get("repeats") else "store"
            add(flag(name), dest=name, action=action, metavar=option["metavar"], help=text)


def _settings(arguments: argparse.Namespace) -> Settings:
    """Merge the options: flags override the TOML file, which overrides a resumed run's own."""
    given = read_toml(Path(arguments.config)) if arguments.config else {}
    flags: dict[str, Any] = {name: getattr(arguments, name) for name in OPTIONS}
    if isinstance(flags["resume"], str):
        if flags["out"] and Path(flags["out"]).resolve() != Path(flags["resume"]).resolve():
            raise UserError("A resumed run stays in its folder. Give --resume and --out the same.")
        flags.update(out=flags["resume"], resume=True)
    flags = {name: value for name, value in flags.items() if value not in (None, [])}
    for name, other in (("valid", "holdout"), ("holdout", "valid")):
        if name in flags:
            given.pop(other, None)
    given.update({name: parse_option(name, value, flag(name)) for name, value in flags.items()})
    if not given.get("resume"):
        earlier = given.get("start_from")
        settings = run_folder.continued(Path(earlier), given) if earlier else by_task.fresh(given)
    elif not given.get("out") or given.get("overwrite"):
        raise UserError("--resume needs the run's folder as --out, and no --overwrite.")
    else:
        settings = run_folder.resumed(Path(given["out"]), given)
    by_task.check(settings)
    return settings


def _check(settings: Settings) -> None:
    """Refuse options that contradict each other, and outputs that cannot be written."""
    if not settings.files:
        raise UserError("Name the file to train on, as in: embedline train clicks.csv")
    if settings.valid and settings.holdout is not None:
        raise UserError("--valid and --holdout exclude each other. Leave one out.")
    if settings.split_by and (settings.valid or settings.holdout == 0):
        raise UserError(
            "--split-by chooses the rows of --holdout. Leave out --valid or --holdout 0."
        )
    if settings.cache_mb and settings.placement == "device":
        raise UserError("--cache-mb is for --placement host or disk.")
    if settings.micro_batches > 1 and settings.pipeline in ("base", "semi-sync"):
        raise UserError("--micro-batches needs --pipeline sparse-dist or prefetch.")
    if settings.out:
        run_folder.check_replaces_nothing(Path(settings.out), settings)
        if Path(settings.out).is_file():
            raise UserError(f"--out: {settings.out} is a file. Name a folder.")
        Path(settings.out).mkdir(parents=True, exist_ok=True)
    if settings.table_dir and not os.access(settings.table_dir, os.W_OK):
        raise UserError(f"--table-dir: cannot write to {settings.table_dir}.")
    if settings.json and settings.json != "-":
        check_writable("--json", settings.json)
        if settings.out:
            run_folder.check_outside("--json", settings.json, Path(settings.out))
        inputs = [
            path
            for paths in (settings.files, settings.valid, settings.test)
            if paths
            for path in expand(paths)
        ]
        if os.path.exists(settings.json) and any(path.samefile(settings.json) for path in inputs):
            raise UserError(f"--json: {settings.json} is one of the input files. Name another.")


@reporting_mistakes
def run(arguments: argparse.Namespace) -> None:
    _check(settings := _settings(arguments))
    result = run_on_ranks(train, settings)
    if result is not None and settings.json:
        text = json.dumps(result, indent=2, allow_nan=False) + "\n"
        with output(None if settings.json == "-" else Path(settings.json)) as file:
            file.write(text)
