"""Whatever a run holds so far."""

from pathlib import Path
from typing import TypeVar

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader
from densenas.core.sources.resolve import load_architecture
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.files import read_text
from densenas.core.storage.records import Document
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header, stored_identity
from densenas.core.storage.writing import StrPath
from densenas.export import Export
from densenas.latency import Measurement, Table
from densenas.latency.measuring.verdict import Target, target_of
from densenas.pipeline.rivals import Rival
from densenas.search import Comparison, Front, SearchResult
from densenas.search.records import SearchPlan, SupernetHeader
from densenas.train.engine.loop import History, read_checkpoint
from densenas.train.records import TrainPlan
from densenas.train.tasks import task_of

D = TypeVar("D", bound=Document)


def _stored(kind: type[D], path: Path) -> D | None:
    return kind.load(path) if path.exists() else None


class RunContents:
    def __init__(self, path: StrPath) -> None:
        self.run = run = RunFolder(path)
        self.table = _stored(Table, run.table) or _stored(Table, run.own_table)
        self.search_plan = _stored(SearchPlan, run.search_settings)
        self.train_plan = _stored(TrainPlan, run.train_settings)
        self.teacher_plan = _stored(TrainPlan, RunFolder(run.teacher).train_settings)
        if not (self.search_plan or self.train_plan or run.own_table.exists()):
            raise DensenasError(f"{run.path} holds no run. Start one with `densenas run`.")
        self.notice = read_text(run.notice) if run.notice.exists() else None
        self.search = _stored(SearchResult, run.search_result)
        self.architecture = load_architecture(run.path) if run.architecture.exists() else None
        self.measurement = _stored(Measurement, run.measurement)
        self.front = _stored(Front, run.front)
        self.comparison = _stored(Comparison, run.comparison)
        # A training that a later search has overtaken says nothing about this network.
        if self.train_plan and not self.train_plan.architecture.same_body(self.architecture):
            self.train_plan = None
        task = self.train_plan and task_of(self.train_plan.architecture)
        self.train = _stored(task.RESULT, run.train_result) if task else None
        self.model = (
            load_header(run.model, ModelHeader) if self.train and run.model.exists() else None
        )
        exports = self._exports() if self.model else []
        self.int8_forms = {e.path: e.conditions.int8_form for e in exports}
        # The file that the example runs, and the one whose way from a frame is shown.
        by_name = sorted(exports, key=lambda e: (Path(e.path).stem != "model", e.path))
        self.shipped = next((e for e in by_name if e.origin.built_for is None), None)
        self.framed = next((e for e in by_name if e.frame_ms), None)
        # An accuracy on other images cannot stand beside the run's own.
        self.exports = [e for e in exports if e.score and (not e.scored_on or e.scored_on.own)]
        self.measurement = self.measurement or next((e for e in exports if e.measured_ms), None)
        rival = _stored(Rival, run.rival) if self.model else None
        self.rival = rival if rival and rival.model_identity == stored_identity(run.model) else None
        home, taught_by = (
            RunFolder(run.teacher),
            self.train_plan and self.train_plan.teacher_identity,
        )
        own_teacher = home.model.exists() and taught_by == stored_identity(home.model)
        self.teacher_timing = _stored(Measurement, home.measurement) if own_teacher else None
        self.mistakes = _stored(task.MISTAKES, run.mistakes) if task and self.train else None
        self.train_history: History = list(self.train.history) if self.train else []
        if self.train_plan and not self.train and run.train_checkpoint.exists():
            self.train_history = read_checkpoint(run.train_checkpoint)["history"]
        self.search_history: History = list(self.search.history) if self.search else []
        self.distribution = (
            self._distribution(self.search_plan)
            if self.search_plan and self.search_plan.total_steps
            else None
        )
        self.target = target_of(run.path, None)
        if not self.target and self.measurement and self.measurement.target_ms:
            self.target = Target(self.measurement.target_ms)

    def _exports(self) -> list[Export]:
        """Those in the run that are of its model as it is now."""
        found = (
            Export.from_dict(v, str(p)).replace(path=p.name)
            for p, v in self.run.export_records.items()
        )
        return [one for one in found if one.model_identity == stored_identity(self.run.model)]

    def _distribution(self, plan: SearchPlan) -> Distribution:
        encoding = Encoding(plan.space)
        if self.search and self.run.supernet.exists():
            return load_header(self.run.supernet, SupernetHeader).distribution(encoding)
        if not self.run.search_checkpoint.exists():
            return Distribution(encoding)
        stored = read_checkpoint(self.run.search_checkpoint)
        self.search_history = stored["history"]
        alpha, beta = np.split(stored["task"]["logits"].numpy()[0], [encoding.allowed.size])
        return Distribution(encoding, alpha.reshape(encoding.allowed.shape), beta)
