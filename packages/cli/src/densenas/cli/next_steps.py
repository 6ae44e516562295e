"""What the next command needs, so that it works as it is printed."""

from __future__ import annotations

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from densenas.core.spaces.architecture import Architecture


def unused(folder: Path, network: Architecture | None = None) -> Path:
    """That folder, unless something is there other than a training of `network`."""
    from densenas.core.spaces.architecture import Architecture

    def suits(path: Path) -> bool:
        if network and (path / "arch.json").is_file():
            return network == Architecture.load(path / "arch.json")
        return not path.exists()

    others = (folder.with_name(f"{folder.name}-{number}") for number in count(2))
    return folder if suits(folder) else next(filter(suits, others))


def new_run_flags() -> list[object]:
    return [] if (folder := unused(Path("run"))) == Path("run") else ["--out", folder]


def train_flags(folder: str) -> list[str]:
    """A new search leaves the model of the earlier one, which training would not replace."""
    from densenas.core.storage.run_folder import RunFolder

    run = RunFolder(folder)
    is_stale = run.holds_training and (
        run.train_settings.stat().st_mtime < run.search_result.stat().st_mtime
    )
    return ["--force"] * is_stale


def export_command(run: Path) -> str:
    """That of the files which the run's backend takes."""
    from densenas.core.storage.run_folder import RunFolder
    from densenas.latency.backends import BACKENDS
    from densenas.latency.tables.table import table_of

    table = table_of(RunFolder(run))
    return BACKENDS[table.conditions.backend if table else "onnxruntime"].FORMAT.command
