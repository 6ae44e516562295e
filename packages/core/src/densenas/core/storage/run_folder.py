"""The files of a run."""

from pathlib import Path
from typing import Any

from densenas.core.storage.reading import read_json
from densenas.core.storage.writing import StrPath

EXPORT_FORMAT = "densenas-export"


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def examples_folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}-example")


def export_record(path: Path) -> dict[str, Any] | None:
    stored = read_json(record_path(path)) if record_path(path).exists() else None
    return stored if isinstance(stored, dict) and stored.get("format") == EXPORT_FORMAT else None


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
        self.space = self.path / "searched-space.toml"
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
        self.chosen_space = self.path / "chosen-space.json"
        self.notice = self.path / "notice.txt"
        self.report = self.path / "report.html"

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
        return [*found, self.measurement, self.front, self.comparison, self.initial, *line_ups]
