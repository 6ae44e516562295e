"""Where an architecture that was derived to a file outside its run came from."""

import os
from pathlib import Path
from typing import ClassVar

from densenas.core.storage.documents import Document


class Origin(Document):
    """`derived` is the file's place in its run's `derived` folder, as a path from its own."""

    FORMAT: ClassVar[str] = "densenas-origin"

    derived: str


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}.origin.json")


def note_origin(path: Path, derived: Path) -> None:
    if path.resolve() != derived.resolve():
        Origin(derived=os.path.relpath(derived.resolve(), path.resolve().parent)).save(
            _beside(path)
        )


def place_in_run(path: Path) -> Path:
    """Where the run keeps what it knows of that architecture file. By default, the file itself."""
    if not _beside(path).is_file():
        return path
    return (path.resolve().parent / Origin.load(_beside(path)).derived).resolve()
