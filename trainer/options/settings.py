"""The options of `embedline train`. Flags, TOML keys and checks all come from this one list."""

import difflib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Convert = Callable[[Any], Any]
PIPELINES = ("base", "sparse-dist", "prefetch", "semi-sync")
TASKS = ("click", "next-item", "retrieval")
TABLE_OPTIMIZERS = ("rowwise_adagrad", "adagrad", "adam", "sgd")


def _number(kind: type, low: float, below: float = math.inf, is_open: bool = False) -> Convert:
    def convert(value: Any) -> Any:
        what = "a whole number" if kind is int else "a number"
        bounds = "" if low == -math.inf else f" {'above' if is_open else 'from'} {low:g}"
        bounds += f" to below {below:g}" if below < math.inf else ""
        try:
            number = kind(value) if type(value) in (str, int, kind) else math.nan
        except ValueError:
            number = math.nan
        if not (low <= number < below and math.isfinite(number)) or (is_open and number == low):
            raise ValueError(f"must be {what}{bounds}")
        return number

    return convert


def _text(value: Any) -> str:
    if type(value) not in (str, int) or value == "":
        raise ValueError("must be a name")
    return str(value)


def _list_of(convert: Convert, separator: str | None = ",") -> Convert:
    def convert_all(value: Any) -> list[Any]:
        if isinstance(value, str) and separator:
            value = [item.strip() for item in value.split(separator) if item.strip()]
        return [convert(item) for item in (value if isinstance(value, list) else [value])]

    return convert_all


def _one_of(*choices: str) -> Convert:
    def convert(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(map(repr, choices))}")
        return value

    return convert


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def _head(value: Any) -> Any:
    return value if isinstance(value, dict) else _text(value)


def _mark(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError("must be a mark, such as , or tab")
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)


def _factor(value: Any) -> float:
    if (number := _number(float, 0, is_open=True)(value)) > 1:
        raise ValueError("must be above 0 and at most 1")
    return float(number)


def _model(value: Any) -> str:
    if _text(value) not in ("dcn", "dlrm") and not all(_text(value).rpartition(":")):
        raise ValueError("must be dcn, dlrm or module:factory")
    return str(value)


def _freeze(value: Any) -> dict[str, int]:
    if not isinstance(value, dict):
        parts = [item.rpartition("=") for item in _list_of(_text, None)(value)]
        if not all(pattern for pattern, _, _ in parts):
            raise ValueError("must be PATTERN=STEPS, as in embeddings=100")
        value = {pattern: steps for pattern, _, steps in parts}
    if any(isinstance(steps, dict) for steps in value.values()):
        raise ValueError('must have its patterns in quotes, as in {"embeddings.userid" = 100}')
    return {pattern: _number(int, 0)(steps) for pattern, steps in value.items()}


def _negatives(value: Any) -> int | str:
    try:
        return "in-batch" if value == "in-batch" else int(_number(int, 1, 2**20 + 1)(value))
    except ValueError:
        raise ValueError("must be a whole number from 1 to 1048576, or in-batch") from None


def _wrap(value: Any) -> str:
    kind, _, argument = _text(value).partition(":")
    is_size = kind == "size" and argument.isdecimal() and int(argument) > 0
    if not (value == "always" or is_size or (kind == "class" and argument)):
        raise ValueError("must be always, size:PARAMETERS or class:NAME,NAME")
    return str(value)


def _option(
    group: str, convert: Convert, default: Any, metavar: str, text: str, **more: Any
) -> Any:
    about = {"group": group, "convert": convert, "metavar": metavar, "help": text, **more}
    return field(
        default_factory=lambda: list(default) if type(default) is tuple else default,
        metadata={**about, "default": default},
    )


_COUNT, _NAMES, _PATHS = _number(int, 1), _list_of(_text), _list_of(_text, None)
_RATE, _AMOUNT = _number(float, 0, 1e31, is_open=True), _number(float, 0, 1e31)


@dataclass
class Settings:
    """The options of a run. Each field's metadata holds its flag's help and check.

    `may_change` marks an option that may differ when the run is resumed, and `shapes_model` one
    that may not even differ with `--from`. `is_path` marks one that names files, and `repeats` one
    whose flag may be given several times. `defaults.py` fills in those that follow from the data.
    `by_task.py` says which tasks take an option, and has the defaults that differ among them.
    """

    # fmt: off
    files: list[str] = _option("data", _PATHS, (), "FILE",
        "CSV, TSV, Parquet, JSON Lines or libsvm files, compressed or not; globs and folders",
        may_change=True, is_path=True)
    valid: list[str] = _option("data", _PATHS, (), "FILE",
        "validation data; may be repeated", may_change=True, is_path=True, repeats=True)
    holdout: float | None = _option("data", _number(float, 0, 1), None, "SHARE",
        "validate on this share of the rows (without --valid: 0.2)")
    split: str = _option("data", _one_of("random", "even"), "random", "HOW",
        "which rows those are: random, or even, as in every fifth")
    split_by: str | None = _option("data", _text, None, "COL",
        "validate on the latest rows, by this column of numbers or ISO dates")
    test: list[str] = _option("data", _PATHS, (), "FILE",
        "data to score once, with the best epoch's model; may be repeated",
        may_change=True, is_path=True, repeats=True)
    label: list[str] | None = _option("data", _NAMES, None, "COL",
        "a name, or a number from 1; a,b for several tasks", shapes_model=True)
    positive_from: float | None = _option("data", _number(float, -math.inf), None, "X",
        "a label of X or more counts as 1", shapes_model=True)
    dense: list[str] | None = _option("data", _NAMES, None, "A,B",
        "columns of numbers", shapes_model=True)
    sparse: list[str] | None = _option("data", _NAMES, None, "A,B",
        "columns of ids; with both flags, other columns are left out", shapes_model=True)
    ignore: list[str] = _option("data", _NAMES, (), "A,B",
        "columns to leave out", shapes_model=True)
    encoding: str | None = _option("data", _text, None, "NAME",
        "of text that is not Unicode or Windows-1252")
    decimal: str | None = _option("data", _one_of(".", ","), None, "MARK",
        "the decimal mark, where the numbers do not show it")
    separator: str | None = _option("data", _mark, None, "MARK",
        "between a text file's cells, where the file does not show it; also tab or space")
    bag_separator: str | None = _option("data", _mark, None, "MARK",
        "between the ids within a cell (default: |); also tab or space", shapes_model=True)
    missing: list[str] | None = _option("data", _list_of(_text), None, "A,B",
        "the words that mean an empty cell (default: NA, null and the like); '' for none",
        shapes_model=True)
    model: str = _option("model", _model, "dcn", "NAME",
        "dcn, dlrm, or your own as module:factory", shapes_model=True)
    head: Any = _option("model", _head, "binary", "HEAD",
        "binary, regression, 'mmoe(experts=4)' or one of your own", shapes_model=True)
    imports: list[str] = _option("model", _PATHS, (), "MODULE",
        "a module or .py file that registers heads; may be repeated",
        may_change=True, repeats=True, flag="import")
    dim: int = _option("model", _number(int, 1, 65536), 16, "N",
        "of an embedding", shapes_model=True)
    top_mlp: list[int] | None = _option("model", _list_of(_number(int, 1, 65536)), None, "N,N",
        "hidden widths (default: by the model and the data)", shapes_model=True)
    cross: str = _option("model", _one_of("parallel", "stacked"), "parallel", "WHERE",
        "dcn's cross layers: parallel to the MLP, or stacked under it", shapes_model=True)
    cross_layers: int = _option("model", _number(int, 1, 256), 2, "N",
        "of dcn", shapes_model=True)
    cross_rank: int | None = _option("model", _number(int, 0, 65536), None, "N",
        "of each cross layer's matrix; 0: full (default: by the columns)", shapes_model=True)
    dropout: float | None = _option("model", _number(float, 0, 1), None, "SHARE",
        "after each layer of the top MLP (default: by the data)")
    batch_norm: bool = _option("model", _switch, False, "",
        "in each layer of the top MLP", shapes_model=True)
    linear: bool | None = _option("model", _switch, None, "",
        "add a weight for each id and number to the output (default: with the binary head)",
        shapes_model=True)
    fm: bool | None = _option("model", _switch, None, "",
        "add dcn's embeddings' dot products to the output (default: with a built-in head)",
        shapes_model=True)
    table_rows: int | None = _option("model", _COUNT, None, "N",
        "hash each column's ids to this many rows (default: each id gets its own)",
        shapes_model=True)
    table_init: float | None = _option("model", _AMOUNT, None, "X",
        "a row's first values lie between -X and X (default: 0.01)", shapes_model=True)
    table_dtype: str = _option("model", _one_of("float32", "bfloat16"), "float32", "TYPE",
        "of the rows: float32 or bfloat16", shapes_model=True)
    task: str = _option("sequences and retrieval", _one_of(*TASKS), "click", "NAME",
        "click, or on a log of events next-item or retrieval; docs/sequences.md has their defaults",
        shapes_model=True)
    user: str | None = _option("sequences and retrieval", _text, None, "COL",
        "the column of the users (default: by its name)")
    item: str | None = _option("sequences and retrieval", _text, None, "COL",
        "the column of the items (default: by its name)")
    time: str | None = _option("sequences and retrieval", _text, None, "COL",
        "the column of numbers or ISO dates (default: by its name, or else the rows' order)")
    max_length: int | None = _option("sequences and retrieval", _number(int, 1, 4097), None, "N",
        "the most items of a sequence (default: 50, or 200 for retrieval)", shapes_model=True)
    blocks: int = _option("sequences and retrieval", _number(int, 1, 65), 2, "N",
        "SASRec's transformer blocks", shapes_model=True)
    attention_heads: int = _option("sequences and retrieval", _COUNT, 1, "N",
        "of each block", shapes_model=True)
    temperature: float | None = _option("sequences and retrieval", _number(float, 1e-3, 1e3), None,
        "X", "divides each cosine (default: 0.1, or 0.085 for retrieval)", shapes_model=True)
    negatives: int | str | None = _option("sequences and retrieval", _negatives, None, "N",
        "that a batch shares, or in-batch (default: 1024, or 8192 for retrieval)")
    keep_seen: bool = _option("sequences and retrieval", _switch, False, "",
        "rank a user's earlier items too, for logs with repeats")
    valid_users: int | None = _option("sequences and retrieval", _COUNT, None, "N",
        "the most users to validate on (default: by the task)")
    balance_tokens: bool = _option("sequences and retrieval", _switch, False, "",
        "trade sequences among the ranks, until all have about as many items")
    start_from: str | None = _option("training", _text, None, "RUN",
        "go on from this run's weights and optimizer state, with its options",
        is_path=True, flag="from")
    epochs: int = _option("training", _COUNT, 40, "N",
        "at most", may_change=True)
    patience: int = _option("training", _number(int, 0), 2, "N",
        "stop after N epochs that validate no better; 0: never", may_change=True)
    batch_size: int | None = _option("training", _COUNT, None, "N",
        "at most, on each rank (default: by the rows)")
    lr: float | None = _option("training", _RATE, None, "X",
        "of the dense part's AdamW (default: 0.003, and less beyond 8 columns of ids)")
    weight_decay: float | None = _option("training", _AMOUNT, None, "X",
        "of the dense part's AdamW (default: by the steps of an epoch)")
    table_optimizer: str = _option("training", _one_of(*TABLE_OPTIMIZERS), "rowwise_adagrad",
        "NAME", "rowwise_adagrad, adagrad, adam or sgd", shapes_model=True)
    table_lr: float | None = _option("training", _RATE, None, "X",
        "of the tables (default: 0.1 for Adagrad, 0.001 for Adam, 1 for SGD)")
    table_decay: float | None = _option("training", _AMOUNT, None, "X",
        "the share of a row that is added to its gradient (default: by the batch size)")
    table_damping: float | None = _option("training", _RATE, None, "ROWS",
        "Adagrad's eps, as the gradient of this many rows (default: by the columns of ids)")
    plateau: float = _option("training", _factor, 0.2, "X",
        "multiply the rates by X after each epoch that validates no better; 1: never")
    bfloat16: bool = _option("training", _switch, False, "",
        "run the dense part under bfloat16 autocast")
    accumulate: int = _option("training", _COUNT, 1, "N",
        "batches a step")
    clip_norm: float | None = _option("training", _RATE, None, "X",
        "limit of the gradient's norm")
    non_finite: str = _option("training", _one_of("skip", "raise"), "skip", "WHAT",
        "skip or raise, for a loss that is not finite", may_change=True)
    freeze: dict[str, int] = _option("training", _freeze, {}, "PATTERN=STEPS",
        "keep parameters or tables as they are at first; may be repeated", repeats=True)
    shuffle_rows: int = _option("training", _number(int, 0), 131_072, "N",
        "the shuffle's window on each rank; 0: in order")
    seed: int = _option("training", _number(int, 0, 10**18), 0, "N",
        "of the weights and the order")
    pipeline: str = _option("running", _one_of(*PIPELINES), "sparse-dist", "NAME",
        "base, sparse-dist, prefetch or semi-sync")
    start_batch: int = _option("running", _number(int, 0), 0, "N",
        "from which semi-sync is stale")
    micro_batches: int = _option("running", _number(int, 1, 257), 1, "K",
        "split each batch, to hide the exchange between ranks", may_change=True)
    compile: bool = _option("running", _switch, False, "",
        "torch.compile the dense part", may_change=True)
    ranks: int | None = _option("running", _number(int, 1, 257), None, "N",
        "processes to start; under torchrun, its own", may_change=True)
    wrap: str | None = _option("running", _wrap, None, "POLICY",
        "shard the dense part with FSDP2: always, size:N or class:NAME", may_change=True)
    placement: str = _option("running", _one_of("device", "host", "disk"), "device", "WHERE",
        "of the tables: device, host or disk", may_change=True)
    cache_mb: float | None = _option("running", _RATE, None, "X",
        "each table's cache (disk: 64)", may_change=True)
    table_dir: str | None = _option("running", _text, None, "DIR",
        "for disk tables during the run (default: --out, or the temporary folder)",
        may_change=True, is_path=True)
    device: str = _option("running", _one_of("auto", "cpu", "cuda"), "auto", "NAME",
        "auto, cpu or cuda", may_change=True)
    threads: int | None = _option("running", _number(int, 1, 4096), None, "N",
        "torch's, on each rank (default: an even share)", may_change=True)
    timeout: float | None = _option("running", _number(float, 0, 1e9, is_open=True), None,
        "SECONDS", "the longest that a step, or a part of a save or a load, may take",
        may_change=True)
    out: str | None = _option("results", _text, None, "DIR",
        "keep the best and the last checkpoint here", may_change=True, is_path=True)
    resume: bool = _option("results", _switch, False, "",
        "go on with the run in --out, with its options", may_change=True)
    overwrite: bool = _option("results", _switch, False, "",
        "replace the run in --out", may_change=True)
    checkpoint_every: int = _option("results", _COUNT, 10_000, "N",
        "batches, besides each epoch's end")
    json: str | None = _option("results", _text, None, "PATH",
        "write the result as JSON; - for standard output", may_change=True, is_path=True)
    tensorboard: str | None = _option("results", _text, None, "DIR",
        "write TensorBoard logs", may_change=True, is_path=True)
    # fmt: on


OPTIONS = {each.name: each.metadata for each in fields(Settings)}


def flag(name: str) -> str:
    """Return the flag of the option `name`, such as `--batch-size`."""
    return "--" + OPTIONS[name].get("flag", name).replace("_", "-")


def parse_option(name: str, value: Any, where: str) -> Any:
    """Check and convert an option's value. An error names `where` it was given."""
    try:
        return OPTIONS[name]["convert"](value)
    except ValueError as error:
        raise UserError(f"{where} {error}, not {value!r}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Return the options in a TOML file. A key is a flag's name; paths count from its folder."""
    try:
        data = path.read_bytes()
        is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        document = tomllib.loads(data.decode("utf-16" if is_wide else "utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is no valid TOML in UTF-8: {error}.") from None
    names, given = {flag(name)[2:]: name for name in OPTIONS}, {}
    for key, value in document.items():
        if (name := names.get(key.replace("_", "-"))) is None:
            nearest = difflib.get_close_matches(key, names, 3, cutoff=0)
            fix = (
                "Put all keys at the top"
                if isinstance(value, dict)
                else "Try " + " or ".join(nearest)
            )
            raise UserError(f"{path}: there is no option {key!r}. {fix}.")
        given[name] = _from_folder(path.parent, name, parse_option(name, value, f"{path}: {key}"))
    return given


def _from_folder(folder: Path, name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_from_folder(folder, name, item) for item in value]
    is_path = names_a_file(name, value) and value != "-"
    return str(folder / Path(value).expanduser()) if is_path else value


def names_a_file(name: str, value: Any) -> bool:
    """Return whether an option's value, or an item of it, starts with a path."""
    module = value if name == "imports" else value.rpartition(":")[0] if name == "model" else ""
    return bool(OPTIONS[name].get("is_path") or module.endswith(".py"))
