"""What Embedline's commands and benchmark may use of the trainer, beyond its public names.

This is no interface for users, and it may change in any release.
"""

from .errors import UserError
from .files.writing import STANDARD_OUTPUT, naming_file, output
from .options import by_task
from .options.settings import OPTIONS, Settings, flag, parse_option, read_toml
from .run import run_folder
from .run.assembly import wrap_policy
from .run.launch import choose_device, run_on_ranks, silence_warnings
from .run.mistakes import describe_mistake, is_mistake
from .run.prediction import predict
from .run.training import train
from .serving.export import PARTS, export
from .serving.recommending import recommend

__all__ = [
    "OPTIONS",
    "PARTS",
    "STANDARD_OUTPUT",
    "Settings",
    "UserError",
    "by_task",
    "choose_device",
    "describe_mistake",
    "export",
    "flag",
    "is_mistake",
    "naming_file",
    "output",
    "parse_option",
    "predict",
    "read_toml",
    "recommend",
    "run_folder",
    "run_on_ranks",
    "silence_warnings",
    "train",
    "wrap_policy",
]
