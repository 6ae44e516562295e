"""Taking what was made from an earlier model out of a run, so that it answers for no other."""

from itertools import count
from pathlib import Path

from densenas.core.errors import log
from densenas.core.storage.run_folder import RunFolder, examples_folder, record_path
from densenas.core.storage.tensor_headers import stored_identity


def _stale(run: RunFolder) -> list[Path]:
    if not run.model.exists():
        return run.exports
    now, ours = stored_identity(run.model), run.exports
    # The first release did not record which model a file was made from.
    is_current = {
        path: record.get("model_identity") in (now, None) and record.get("trained")
        for path, record in run.export_records.items()
        if record_path(path) in ours
    }
    if not (files := [path for path, current in is_current.items() if not current]):
        return []
    if not any(is_current.values()):
        return ours
    shared = {examples_folder(path) for path, current in is_current.items() if current}
    return [*files, *map(record_path, files), *({*map(examples_folder, files)} - shared)]


def set_aside_stale_exports(run: RunFolder) -> None:
    """Those that are not of the model that the run holds now, or all of them if it holds none.

    They are moved whole, since someone may have edited an example or built it there. The report is
    only deleted, as `densenas report` writes it again.
    """
    if (stale := _stale(run)) or not run.model.exists():
        run.report.unlink(missing_ok=True)
    if not stale:
        return
    folder = next(path for n in count(1) if not (path := run.path / f"earlier-{n}").exists())
    folder.mkdir()
    for path in filter(Path.exists, stale):
        path.rename(folder / path.name)
    log.warning("The exports and examples of an earlier model were moved to %s.", folder)
