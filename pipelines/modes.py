"""torch's thread-local modes, which a job carries to its lane."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch


@dataclass(frozen=True)
class Modes:
    device_type: str
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    threads: int = field(compare=False)

    @classmethod
    def current(cls, device_type: str) -> "Modes":
        autocasts = torch.is_autocast_enabled(device_type)
        return cls(
            device_type,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype(device_type) if autocasts else None,
            torch.get_num_threads(),
        )

    def for_inputs(self) -> "Modes":
        """A batch loaded during an evaluation may be trained on, so it is no inference tensor."""
        return replace(self, inference=False) if self.inference else self

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        now = Modes.current(self.device_type)
        if now.threads != self.threads:
            torch.set_num_threads(self.threads)  # the order of a parallel sum depends on it
        if now == self:
            yield
            return
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None),
        ):
            yield
