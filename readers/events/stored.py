"""`Events` as a Parquet file.

It has a row for each item and then for each user, in the order of their numbers: `id` and `hash`.
A user's row also has the numbers of its `items`, how many of those are `new`, and as `times` whole
numbers in the order of the events' times.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import DataError
from .columns import Columns
from .numbering import Numbering
from .scratch import ScratchArray, ranges_of

FORMAT_VERSION = 1
RECORD = np.dtype([("item", np.int32), ("time", np.int64)])
_SCHEMA = pa.schema(
    {
        "id": pa.large_string(),
        "hash": pa.uint64(),
        "items": pa.large_list(pa.int32()),
        "times": pa.large_list(pa.int64()),
        "new": pa.int64(),
    }
)


class Contents(NamedTuple):
    """`file` has a `RECORD` for each event, user by user. `missing` has the words that are no id.

    `rows` and `checksum` are those of the files that were read last.
    """

    file: ScratchArray
    lengths: np.ndarray
    new_lengths: np.ndarray
    users: Numbering
    items: Numbering
    columns: Columns
    missing: tuple[str, ...]
    rows: int
    checksum: int


def write(file: Any, contents: Contents, read: Callable[[np.ndarray], np.ndarray]) -> None:
    users, items, columns = contents.users, contents.items, contents.columns
    about = {
        "format_version": FORMAT_VERSION,
        "roles": {"user": columns.user, "item": columns.item, "time": columns.time},
        "columns": columns.all,
        "keeps_zeros": {"user": users.keeps_zeros, "item": items.keeps_zeros},
        "missing": contents.missing,
        "rows": contents.rows,
        "checksum": contents.checksum,
    }
    schema = _SCHEMA.with_metadata({"embedline": json.dumps(about)})
    with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
        nothing = [pa.nulls(len(items), schema.field(name).type) for name in schema.names[2:]]
        writer.write_table(pa.table([items.ids, items.hashes, *nothing], schema=schema))
        for own in ranges_of(contents.lengths):
            offsets = np.concatenate([[0], contents.lengths[own].cumsum()])
            records = read(own)
            lists = [
                pa.LargeListArray.from_arrays(offsets, records[n].copy()) for n in ("item", "time")
            ]
            parts = [users.ids.take(own), users.hashes[own], *lists, contents.new_lengths[own]]
            writer.write_table(pa.table(parts, schema=schema))


def read(path: Path) -> Contents:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            about = json.loads(file.schema_arrow.metadata[b"embedline"])
            if about["format_version"] != FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {about['format_version']}, and this Embedline "
                    f"reads up to {FORMAT_VERSION}. Upgrade Embedline."
                )
            return _contents(file, about)
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Restore it from a copy.") from None
    except (pa.ArrowException, OSError, KeyError, TypeError, json.JSONDecodeError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{path} is damaged ({cause}). Restore it from a copy.") from None


def _contents(file: Any, about: dict[str, Any]) -> Contents:
    events, parts = ScratchArray(RECORD), []
    for group in range(file.num_row_groups):
        table = file.read_row_group(group)
        fields = [pc.list_flatten(table[name]).to_numpy() for name in ("items", "times")]
        events.write(np.rec.fromarrays(fields, dtype=RECORD))
        lengths = pc.list_value_length(table["items"])
        parts.append(table.drop_columns(["items", "times"]).append_column("length", lengths))
    whole = pa.concat_tables(parts)
    users, items = (
        whole.filter(pc.field("new").is_valid() == is_user) for is_user in (True, False)
    )
    numberings = (
        Numbering(own["id"].combine_chunks(), own["hash"].to_numpy(), about["keeps_zeros"][role])
        for role, own in (("user", users), ("item", items))
    )
    return Contents(
        events,
        users["length"].to_numpy(),
        users["new"].to_numpy(),
        next(numberings),
        next(numberings),
        Columns(**about["roles"], all=tuple(about["columns"])),
        tuple(about["missing"]),
        about["rows"],
        about["checksum"],
    )
