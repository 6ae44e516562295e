"""A finished search, opened for other networks."""

import shutil

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.tensor_files import load_tensors
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath
from densenas.data.released_splits import load_recorded, split_as
from densenas.data.sets.dataset import Data
from densenas.latency.measuring.devices import AwayError, table_backend
from densenas.latency.tables.builder import build_table
from densenas.latency.tables.table import Table
from densenas.search.records import SearchPlan, SupernetHeader
from densenas.search.registry import method_for
from densenas.search.select.budget import Selection
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem, searched_data
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run


class FinishedSearch:
    """`table` takes the place of the run's own, and is `foreign` if it differs."""

    def __init__(self, path: StrPath, table: Table | None, measure: bool) -> None:
        self.run = run = RunFolder(path)
        if not (run.search_settings.exists() and (run.supernet.exists() or run.model.exists())):
            raise DensenasError(f"{run.path} holds no finished search. Run `search run` first.")
        self.plan = plan = SearchPlan.load(run.search_settings)
        if not (plan.total_steps or plan.subnets):
            raise DensenasError(
                f"{run.path} had too little time to search, so it has no ranked networks. Run its "
                "`densenas run` again in another --out."
            )
        self.space = plan.subnets or plan.space
        self.foreign = table is not None and table.content_hash != plan.table_hash
        table = table if self.foreign else self._own_table()
        self.cost_model = CostModel(Encoding(self.space), table)
        self.measuring = self.cost_model.can_measure(measure)
        self.target = plan.settings.target
        if run.supernet.exists():
            self.target = load_header(run.supernet, SupernetHeader).target

    def _own_table(self) -> Table | None:
        """A run that only fine-tuned its parent has yet to measure the subnets."""
        run, own = self.run, Table.load(self.run.table) if self.plan.table_hash else None
        if own is None or self.space == self.plan.space:
            return own
        if run.subnets_table.exists() and (kept := Table.load(run.subnets_table)).complete:
            return kept
        try:
            with table_backend(own) as backend:
                settings = backend.settings
        except AwayError as away:
            raise DensenasError(
                f"{run.path} has yet to measure its parent's subnets, but {away}. Run this "
                "command on that device once, or give --host."
            ) from None
        return build_table(self.space, run.subnets_table, settings)

    def searched_data(self, given: StrPath | Data | None) -> Data:
        record = self.plan.data.in_run(self.run.labels)
        if (source := record.source if given is None else given) is None:
            raise DensenasError("The search's data came from Python. Pass it again as `data`.")
        read = source if isinstance(source, Data) else load_recorded(record, source)
        data = split_as(read, [record])
        now = data.record()
        # Other test images do no harm here, but the content of both splits has one fingerprint.
        same_test = now.test_fingerprint == record.test_fingerprint
        if now.train_fingerprint != record.train_fingerprint or (same_test and record.changes(now)):
            raise DensenasError(
                f"The training images are not those that {self.run.path} was searched on. Give "
                "--data the same images."
            )
        return data

    def _problem(self, data: Data, ranks: Distributed, how: Preprocessing) -> Problem:
        """A parent that the run fine-tuned has seen all but its training's validation images."""
        plan, teacher = self.plan, RunFolder(self.run.teacher)
        start, marks = (teacher.model, None) if plan.subnets else (teacher.initial, plan.validation)
        parent = Model.load(start) if plan.space.parent_name and start.exists() else None
        run = Run(self.run, searched_data(data, plan.settings, parent, marks), ranks.alone)
        return Problem(
            run, plan.settings, self.cost_model, self.target, how, parent, self.measuring
        )

    def prepare(self, given: StrPath | Data | None, ranks: Distributed) -> None:
        """The model of a run that only fine-tuned its parent becomes its subnets' teacher."""
        if self.run.supernet.exists():
            return
        log.info("%s is a whole parent, so its subnets are prepared first.", self.run.path)
        data, teacher = self.searched_data(given), RunFolder(self.run.teacher)
        with Run(self.run, data, ranks.alone).held():
            teacher.path.mkdir(exist_ok=True)
            shutil.copy(self.run.initial, teacher.initial)
            (tuned := Model.load(self.run.model)).save(teacher.model)
            how = tuned.preprocessing.replace(input_size=self.space.input_size)
            method_for(self.space).prepare(self._problem(data, ranks, how), tuned)

    def selection(self, data: Data, ranks: Distributed) -> Selection:
        header, weights = load_tensors(self.run.supernet, SupernetHeader)
        problem = self._problem(data, ranks, header.preprocessing)
        steps = self.plan.total_steps or self.plan.wanted_steps or 0
        candidates = method_for(self.space).reopen(problem, steps, header, weights)
        return Selection(candidates, self.cost_model, self.measuring)

    def margin(self, given_percent: float | None) -> float:
        return self.cost_model.margin_percent(given_percent, self.measuring)
