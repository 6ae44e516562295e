"""Looking into tables: one as CSV, two side by side."""

import csv
import io
from statistics import median

from densenas.core.storage.records import Record, differences
from densenas.core.storage.writing import StrPath, write_new
from densenas.latency.tables.table import Table


class EntryChange(Record):
    key: str
    old_ms: float
    new_ms: float
    change_percent: float


class TableDiff(Record):
    """`entries` holds the raw times of the ops in both tables, largest change first."""

    conditions: tuple[str, ...]
    space: tuple[str, ...]
    median_change_percent: float | None
    entries: tuple[EntryChange, ...]
    removed: tuple[str, ...]
    added: tuple[str, ...]


def diff_tables(old: Table, new: Table) -> TableDiff:
    """What changed between two tables: in the conditions, the space and each op."""
    before, after = old.conditions, new.conditions
    changes = [
        EntryChange(
            key=key,
            old_ms=entry.ms,
            new_ms=new.entries[key].ms,
            change_percent=100 * (new.entries[key].ms - entry.ms) / max(entry.ms, 1e-9),
        )
        for key, entry in old.entries.items()
        if key in new.entries
    ]
    return TableDiff(
        conditions=(*before.differences(after), *before.frame_differences(after)),
        space=tuple(differences(old.space.model_dump(), new.space.model_dump())),
        median_change_percent=median(c.change_percent for c in changes) if changes else None,
        entries=tuple(sorted(changes, key=lambda change: -abs(change.change_percent))),
        removed=tuple(key for key in old.entries if key not in new.entries),
        added=tuple(key for key in new.entries if key not in old.entries),
    )


def write_csv(table: Table, out: StrPath, *, force: bool = False) -> None:
    """Write one row for each measured op of the table's space.

    Raises `DensenasError` if `out` holds something else and `force` is not set.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["key", "macs", "raw_ms", "calibrated_ms", "spread_ms", "samples", "quiet"])
    for segment in table.space.segments():
        if entry := table.entries.get(segment.key):
            times = [entry.ms, table.cost_ms(segment), entry.spread_ms]
            writer.writerow([segment.key, segment.macs, *times, entry.samples, entry.quiet])
    write_new(out, text.getvalue().encode(), force)
