"""The state of a loader, or of an iterator, that has `state_dict` and `load_state_dict`."""

import pickle
from typing import Any

import torch


def capture(loader: Any) -> bytes | Exception | None:
    """Return a copy of the state, or what has kept it from one."""
    if loader is None:
        return None
    try:
        state, generator = loader.state_dict(), getattr(loader, "generator", None)
        drawn = bytes(generator.get_state().numpy()) if type(generator) is torch.Generator else None
        return pickle.dumps((state, drawn))
    except Exception as error:  # raised if the pipeline's state is ever asked for
        return error.with_traceback(None)


def restore(loader: Any, saved: bytes, ends_epoch: bool = False) -> None:
    state, drawn = pickle.loads(saved)
    loader.load_state_dict(state)
    # A StatefulDataLoader applies a state when it next makes an iterator, which draws random
    # numbers that the first run did not. Let that happen now, before the generators are set.
    loader.state_dict()
    if ends_epoch:
        iter(loader)  # takes the rest of that epoch, so that the caller's iter() starts anew
    if drawn and getattr(loader, "generator", None):
        loader.generator.set_state(torch.frombuffer(bytearray(drawn), dtype=torch.uint8))
