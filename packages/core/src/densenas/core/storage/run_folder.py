"""The files of a run."""

import hashlib
import os
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from densenas.core.errors import log
from densenas.core.storage.files import read_json
from densenas.core.storage.records import Document
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath

EXPORT_FORMAT, BUDGET_FORMAT = "densenas-export", "densenas-budget"
# The command line that is being carried out. A stage that begins stores it.
COMMAND: ContextVar[str | None] = ContextVar("command", default=None)


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def examples_folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}-example")


def export_record(path: Path) -> dict[str, Any] | None:
    stored = read_json(record_path(path)) if record_path(path).exists() else None
    return stored if isinstance(stored, dict) and stored.get("format") == EXPORT_FORMAT else None


def warn_if_edited(path: Path) -> None:
    """A runtime would run an exported file whose weights were zeroed."""
    stored = export_record(path)
    if stored and stored.get("sha256") != hashlib.sha256(path.read_bytes()).hexdigest():
        log.warning(
            "%s is damaged or was edited: it does not match the checksum in %s. Unless you changed "
            "it, export it again with --force.",
            *(path, record_path(path).name),
        )


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.table = self.path / "lut.json"
        self.own_table = self.path / "measured-lut.json"
        self.search_settings = self.path / "search-settings.json"
        self.search_checkpoint = self.path / "search-checkpoint.pt"
        self.supernet = self.path / "supernet.safetensors"
        self.search_result = self.path / "search.json"
        self.architecture = self.path / "arch.json"
        self.derived = self.path / "derived"
        self.front = self.path / "front.json"
        self.compare = self.path / "compare"
        self.comparison = self.path / "comparison.json"
        self.initial = self.path / "initial.safetensors"
        self.teacher = self.path / "teacher"
        self.train_settings = self.path / "train-settings.json"
        self.train_checkpoint = self.path / "train-checkpoint.pt"
        self.train_result = self.path / "train.json"
        self.mistakes = self.path / "mistakes.json"
        self.model = self.path / "model.safetensors"
        self.measurement = self.path / "measurement.json"
        self.rival = self.path / "rival.json"
        self.budget = self.path / "budget.json"
        self.labels = self.path / "labels"
        self.plan = self.path / "plan.json"
        self.subnets_table = self.path / "subnets-lut.json"
        self.notice = self.path / "notice.txt"
        self.report = self.path / "report.html"

    def stored_budget(self, path: Path) -> dict[str, Any] | None:
        """As `budget` holds it: that of the run itself, its model, or a network in `derived`."""
        if path.parent.resolve() == self.derived.resolve():
            record = path.with_name(f"{path.stem}.result.json")
        elif not (path.is_dir() or path.stem in (self.model.stem, self.architecture.stem)):
            return None
        elif self.budget.exists() and not self.search_result.exists():
            return dict(read_json(self.budget))
        else:
            record = self.search_result
        stored = read_json(record) if record.exists() else {}
        # Without a batch size, the search was on MACs.
        if not (stored.get("target") and stored.get("batch_size")):
            return None
        has_table = record == self.search_result and self.table.exists()
        timed = stored["measurement"] or (read_json(self.table) if has_table else {})
        budget = {"target_ms": stored["target"], "conditions": timed.get("conditions")}
        return {"format": BUDGET_FORMAT, "version": 1, **budget}

    @property
    def holds_search(self) -> bool:
        """Whether a search has got far enough here to leave something worth keeping."""
        return self.search_settings.exists() and any(p.exists() for p in self.search_products)

    @property
    def holds_training(self) -> bool:
        """Likewise for a training."""
        return self.train_settings.exists() and any(p.exists() for p in self.train_products)

    @property
    def train_products(self) -> list[Path]:
        return [self.train_result, self.model, self.mistakes, self.train_checkpoint]

    @property
    def export_records(self) -> dict[Path, dict[str, Any]]:
        """Each exported file's record, the one under the default name first."""
        paths = sorted(self.path.glob("*.*.json"), key=lambda p: (not p.match("model.*"), p))
        files = (path.with_suffix("") for path in paths)
        return {file: record for file in files if (record := export_record(file))}

    @property
    def exports(self) -> list[Path]:
        """All that was made from a model here, apart from the report."""
        files = [
            path
            for path, record in self.export_records.items()
            if record.get("model_identity") or path.name.startswith(("model.", "model-"))
        ]
        files += [self.path / f"model.{end}" for end in ("onnx", "tflite", "engine")]
        found = [*files, *map(record_path, files), *map(examples_folder, files), self.rival]
        found += [*self.path.glob("model.*-example"), *self.path.glob("int8-*.safetensors")]
        return [path for path in dict.fromkeys(found) if path.exists()]

    @property
    def search_products(self) -> list[Path]:
        """What a new search in this folder makes untrue."""
        found = [self.search_result, self.architecture, self.supernet, self.search_checkpoint]
        line_ups = self.compare.glob("contenders-*.json")
        found += [self.subnets_table]
        return [*found, self.measurement, self.front, self.comparison, self.initial, *line_ups]


class Origin(Document):
    """`derived` is the file's place in its run's `derived` folder, as a path from its own."""

    FORMAT: ClassVar[str] = "densenas-origin"

    derived: str


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}.origin.json")


def note_origin(path: Path, derived: Path) -> None:
    if path.resolve() != derived.resolve():
        relative = os.path.relpath(derived.resolve(), path.resolve().parent)
        Origin(derived=relative).save(_beside(path))


def place_in_run(path: Path) -> Path:
    """Where the run keeps what it knows of that architecture file. By default, the file itself."""
    if not _beside(path).is_file():
        return path
    return (path.resolve().parent / Origin.load(_beside(path)).derived).resolve()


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
