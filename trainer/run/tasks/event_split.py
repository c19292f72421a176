"""Opening a log of events, and setting apart those to validate and to test on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ....readers import Events, open_events
from ...errors import UserError
from ...options.settings import Settings
from .. import reading, run_folder
from .base import Say

_LEAST_EVENTS = 3
"""Of a user who is evaluated: next-item needs a history, a validation and a test."""
_HOLDOUT, _VALID_USERS, _LEAST_VALID_USERS = 0.2, {"next-item": 50_000, "retrieval": 5000}, 100
_SEED = 0
"""Not `--seed`, so that runs with different seeds validate on the same events."""


@dataclass(frozen=True)
class HeldOut:
    """For each of `users`, the model gets the `known` events and should find the `targets`."""

    known: Events
    targets: Events

    @property
    def users(self) -> np.ndarray:
        return np.flatnonzero((self.targets.lengths > 0) & (self.known.lengths > 0))

    @property
    def rows(self) -> int:
        return int(self.targets.lengths[self.users].sum())


@dataclass(frozen=True)
class Log:
    """`events` has all of the training files and of `--from`. `short_users` are not evaluated."""

    events: Events
    paths: list[Path]
    train: Events
    valid: HeldOut | None
    test: HeldOut | None
    valid_checksum: int | None
    short_users: int


def open_log(settings: Settings, say: Say) -> Log:
    """Read all files, show what was found, and split the events."""
    opened, events = _open_training_files(settings)
    say(opened)
    latest, of_files = events, {}
    for name in (name for name in ("valid", "test") if getattr(settings, name)):
        later = open_events(getattr(settings, name), after=latest, **reading.text_options(settings))
        say(later)
        latest, of_files[name] = later, _held_out_in(later, name, settings, say)
    valid_file = of_files["valid"].known if settings.valid else None
    if settings.resume and settings.out:
        run_folder.check_same_data(Path(settings.out), opened, valid_file)
    is_active = events.new_lengths > 0  # with --from, the others have nothing new to teach
    is_long = is_active & (events.lengths >= _LEAST_EVENTS)
    train, valid, test = events, of_files.get("valid"), of_files.get("test")
    short_users = 0
    if not settings.valid and settings.holdout != 0:
        if not is_long.any():
            raise UserError(
                f"No user has {_LEAST_EVENTS} events, so there is none to validate on. Check "
                "--user, or pass --holdout 0."
            )
        if short_users := int((is_active & ~is_long).sum()):
            say(
                f"  note: {short_users:,} users have under {_LEAST_EVENTS} events, so none of "
                "theirs is held out"
            )
        if settings.task == "next-item" and test is None:
            test = HeldOut(*train.split(is_long))
            train = test.known
        valid = _validation(train, np.flatnonzero(is_long), settings)
        train = valid.known
    train = train.split(np.where(is_active, 0, train.lengths))[0]
    if lonely := int((train.lengths == 1).sum()):
        say(f"  note: {lonely:,} users have one event to train on, which teaches nothing")
    checksum = valid_file.checksum if valid_file else None
    return Log(events, opened.paths, train, valid, test, checksum, short_users)


def _open_training_files(settings: Settings) -> tuple[Events, Events]:
    """Return what the files hold, and the histories of the run."""
    options: dict[str, Any] = {
        **{name: getattr(settings, name) for name in ("user", "item", "time", "ignore", "missing")},
        **reading.text_options(settings),
    }
    own = Path(settings.out or "", run_folder.HISTORIES)
    if settings.resume and own.exists():  # so the run of --from may be gone
        stored = Events.load(own)
        return open_events(settings.files, like=stored, **options), stored
    if not settings.start_from:
        return (events := open_events(settings.files, **options)), events
    earlier = Events.load(run_folder.find(Path(settings.start_from))[0] / run_folder.HISTORIES)
    events = open_events(settings.files, after=earlier, **options)
    if not events.new_lengths.any():  # more epochs on the same log, so hold out the same events
        events.new_lengths = earlier.new_lengths
    return events, events


def _held_out_in(later: Events, name: str, settings: Settings, say: Say) -> HeldOut:
    """Make targets of the events that `later` adds: all for retrieval, else each user's first."""
    known, targets = later.split(later.new_lengths)
    if settings.task == "next-item":
        all_but_the_first = targets.lengths - 1
        targets = targets.split(all_but_the_first)[0]
    if not len((held_out := HeldOut(known, targets)).users):
        raise UserError(
            f"The files of --{name} have no new event of a user who is in the training files. "
            "Name others."
        )
    if unknown := int((known.lengths == 0).sum()):
        say(f"  note: {unknown:,} of these users have no earlier event, and are not evaluated")
    if name == "valid" and settings.valid_users:
        return HeldOut(known, _only(targets, _drawn(held_out.users, settings.valid_users)))
    return held_out


def _validation(events: Events, users: np.ndarray, settings: Settings) -> HeldOut:
    counts, most = np.zeros_like(events.lengths), _VALID_USERS[settings.task]
    if settings.task == "next-item":
        counts[_drawn(users, settings.valid_users or most)] = 1
        return HeldOut(*events.split(counts))
    # Each of these users loses many events to train on, so most users are spared.
    most = min(max(len(users) // 3, _LEAST_VALID_USERS), most)
    users = _drawn(users, settings.valid_users or most)
    wanted = np.rint((settings.holdout or _HOLDOUT) * events.new_lengths[users])
    counts[users] = wanted.clip(1, events.lengths[users] - 1)
    return HeldOut(*events.split(counts, seed=None if events.columns.time else _SEED))


def _drawn(users: np.ndarray, most: int) -> np.ndarray:
    return np.random.default_rng(_SEED).permutation(users)[:most]


def _only(events: Events, users: np.ndarray) -> Events:
    dropped = events.lengths.copy()
    dropped[users] = 0
    return events.split(dropped)[0]
