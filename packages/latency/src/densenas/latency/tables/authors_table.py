"""The DenseNAS authors' TITAN Xp table: a nested list of times, by position."""

import math
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from densenas.core.errors import DensenasError
from densenas.core.spaces.dense import Space, load_preset
from densenas.core.storage.files import exclusive, read_json
from densenas.core.storage.writing import StrPath
from densenas.latency.conditions import Conditions
from densenas.latency.tables.table import Entry, Table

_CONDITIONS = Conditions(
    device="TITAN Xp",
    on_gpu=True,
    backend="torch",
    versions={},
    batch_size=32,
    precision="fp32",
    threads=1,
    options={},
    method="imported from Fang et al. (2020): mean time of each op alone",
)
_EXPECTED = "Give the authors' lat_list_densenas_mbv2_xp32, unchanged."


def import_table(source: StrPath, out: StrPath = "lut.json", *, force: bool = False) -> Table:
    """Convert the DenseNAS authors' TITAN Xp list into a table for the space `mobile`.

    `source` is their `lat_list_densenas_mbv2_xp32`. Nothing in it is run. Raises `DensenasError` if
    the list is not theirs, or if `out` holds another table and `force` is not set.
    """
    space = load_preset("mobile").adapt(classes=100)
    try:
        times = _times_by_key(read_json(source), space)
    except DensenasError as error:
        cause = str(error).removesuffix(" Restore it, or make it again.")
        raise DensenasError(f"Cannot import a plain list of numbers: {cause} {_EXPECTED}") from None
    entries = {
        key: Entry(ms=fmean(values), spread_ms=max(values) - min(values), samples=len(values))
        for key, values in times.items()
    }
    created = datetime.now(UTC).isoformat(timespec="seconds")
    table = Table(space=space, conditions=_CONDITIONS, created=created, entries=entries)
    path = Path(out)
    with exclusive(path):
        if path.exists() and not force:
            if (old := Table.load(path)).entries == entries:
                return old
            raise DensenasError(
                f"{path} holds another table. Choose another --out, or use --force."
            )
        table.save(path)
    return table


def _items(value: Any, count: int, what: str) -> list[Any]:
    if not isinstance(value, list) or len(value) != count:
        found = f"{len(value)} items" if isinstance(value, list) else "no list"
        raise DensenasError(f"expected {count} items for {what}, and found {found}.")
    return value


def _by_source(space: Space, rows: Any, target: int, what: str) -> list[tuple[int, Any]]:
    nearest_first = [i for i, j in reversed(space.edges) if j == target]
    return list(zip(nearest_first, _items(rows, len(nearest_first), what), strict=True))


def _times_by_key(listing: Any, space: Space) -> dict[str, list[float]]:
    times: dict[str, list[float]] = defaultdict(list)

    def add(key: str, value: Any) -> None:
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise DensenasError(f"the time for '{key}' is not a positive, finite number.")
        times[key].append(value)

    fixed, blocks, tails, classifier = _items(listing, 4, "the whole list")
    add(space.fixed_segment.key, fixed)
    for index, block in enumerate(_items(blocks, len(space.blocks), "the blocks"), 1):
        heads, stacking = _items(block, 2, f"block {index}")
        for source, row in _by_source(space, heads, index, f"block {index}'s heads"):
            for op, ms in zip(space.ops, _items(row, 6, f"a head of block {index}"), strict=True):
                add(space.head(source, index, op).key, ms)
        if count := space.blocks[index - 1].stacking:
            for row in _items(stacking, count, f"block {index}'s stacking layers"):
                # The last column is skip, which costs nothing.
                for op, ms in zip(space.ops, _items(row, 7, "a stacking layer")[:6], strict=True):
                    add(space.stacking(index, op).key, ms)
    for source, ms in _by_source(space, tails, space.tail_index, "the tail"):
        tail, last = space.closing_segments(space.shape(source))
        add(tail.key, ms)
    add(last.key, classifier)
    return times
