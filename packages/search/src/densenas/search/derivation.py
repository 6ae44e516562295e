"""More architectures from a finished search, without repeating it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.networks.tensor_files import load_tensors
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.run_folder import RunFolder, note_origin
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath, write_atomic, write_new
from densenas.data.dataset import Data
from densenas.data.released_splits import load_recorded, split_as
from densenas.latency.tables.table import Table
from densenas.search.records import (
    DerivedFile,
    Front,
    SearchPlan,
    SupernetHeader,
    refuse_unsearched,
)
from densenas.search.registry import method_for
from densenas.search.select.budget import Selection
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem, searched_data
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.failures import explained_failures
from densenas.train.run import Run


class FinishedSearch:
    """A finished search, opened for deriving."""

    def __init__(self, path: StrPath, table: Table | None, measure: bool) -> None:
        self.run = run = RunFolder(path)
        if not run.supernet.exists():
            refuse_unsearched(run)
            raise DensenasError(f"{run.path} holds no finished search. Run `search run` first.")
        self.plan = SearchPlan.load(run.search_settings)
        self.header, self.weights = load_tensors(run.supernet, SupernetHeader)
        self.identity = stored_identity(run.supernet)
        own = Table.load(run.table) if self.plan.table_hash else None
        self.foreign = table is not None and table.content_hash != self.plan.table_hash
        self.cost_model = CostModel(Encoding(self.plan.space), table or own)
        self.measuring = self.cost_model.can_measure(measure)

    def searched_data(self, given: StrPath | Data | None) -> Data:
        record = self.plan.data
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

    def still_holds(self, old: DerivedFile, target: float | None) -> bool:
        """Whether deriving now would answer the question that `old` did."""
        table = self.cost_model.table
        return (
            old.search_hash == self.identity
            and old.target == target
            and (old.measurement is not None) == self.measuring
            and (not table or math.isclose(old.predicted_ms or 0, table.total_ms(old.architecture)))
        )

    def selection(self, data: Data, ranks: Distributed) -> Selection:
        plan, start = self.plan, RunFolder(self.run.teacher).initial
        parent = Model.load(start) if plan.space.parent_name and start.exists() else None
        run = Run(self.run, searched_data(data, plan.settings, parent), ranks.alone)
        header, cost_model = self.header, self.cost_model
        problem = Problem(
            run,
            plan.settings,
            cost_model,
            header.target,
            header.preprocessing,
            parent,
            self.measuring,
        )
        method = method_for(plan.space)
        if plan.total_steps:
            candidates = method.reopen(problem, plan.total_steps, header, self.weights)
        else:
            log.warning(
                "%s had no time to search, so this is the largest network that fits.", self.run.path
            )
            candidates = method.unsearched(problem)
        return Selection(candidates, cost_model, self.measuring)

    def margin(self, given_percent: float | None) -> float:
        return self.cost_model.margin_percent(given_percent, self.measuring)

    def check(self, target: float, margin_percent: float) -> None:
        self.cost_model.check_target(target, margin_percent)
        # Pruning trained nothing for a budget, so it judges all of them alike.
        searched = None if self.foreign or self.plan.space.parent_name else self.header.target
        if searched and not 0.9 * searched[0] <= target <= 1.1 * searched[1]:
            log.warning(
                "The search was for %.4g to %.4g, so it judges networks at %.4g less "
                "well. A search with a LO:HI target covers a range.",
                *(*searched, target),
            )

    def path_for(self, target: float | None, extras: Sequence[str] = ()) -> Path:
        table = self.cost_model.table
        budget = f"{target:g}{'ms' if table else 'mmacs'}" if target else "viterbi"
        device = [table.content_hash[:8]] if table and self.foreign else []
        return self.run.derived / f"{'-'.join([budget, *extras, *device])}.json"


def searched_target(run: StrPath) -> tuple[float, float] | None:
    """The target that a search was given."""
    path = RunFolder(run).search_settings
    if not path.exists():
        raise DensenasError(f"{run} holds no search. Run `search run` first.")
    return SearchPlan.load(path).settings.target


@without_tf32()
def derive(
    run: StrPath = "run",
    target: float | None = None,
    table: Table | None = None,
    out: StrPath | None = None,
    *,
    margin_percent: float | None = None,
    max_macs: float | None = None,
    max_params: float | None = None,
    measure: bool = True,
    data: StrPath | Data | None = None,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
) -> DerivedFile:
    """Derive the best network for a budget from a finished search.

    Args:
        run: The folder of a finished search.
        target: The budget, in the search's unit. By default, the search's own.
        table: Any table of the searched space. By default, the run's own.
        out: The architecture file to write. By default, one in the run's `derived` folder.
        margin_percent: How far under the target to stay. By default 0 when measuring, and
            otherwise the table's stated error.
        max_macs: The most multiply-accumulates that a network may have.
        max_params: The most parameters that a network may have.
        measure: Time networks if the table's device is at hand.
        data: The images, or what `load_data` takes. By default, those of the run.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.

    Returns:
        The network, its latency and its file.

    Raises:
        DensenasError: No network fits, the images are not those of the search, or `out` holds
            another network.
    """
    finished = FinishedSearch(run, table, measure)
    if target is None and finished.header.target:
        if finished.foreign:
            raise DensenasError("The search's target was for another table. Give --target-ms.")
        target = finished.header.target[1]
    margin = finished.margin(margin_percent) if target else 0.0
    if target is not None:
        finished.check(target, margin)
    options = {"margin": margin_percent, "macs": max_macs, "params": max_params}
    extras = [f"{name}{value:.10g}" for name, value in options.items() if value is not None]
    default = finished.path_for(target, extras if measure else [*extras, "predicted"])
    path = Path(out) if out else default
    # What was derived is kept beside the default path, so that asking again costs nothing.
    record = default.with_name(f"{default.stem}.result.json")
    old = DerivedFile.load(record) if record.exists() and not force else None
    images = None if data is None else finished.searched_data(data)
    kept = default.with_suffix(".safetensors")
    if table and finished.foreign:
        table.save(default.with_name(f"{default.stem}.lut.json"))  # For the training to keep.
    if old and finished.still_holds(old, target) and (kept.exists() or not old.parent):
        weights = kept.read_bytes() if old.parent else None
        return _store(old.replace(path=str(path)), record, force, weights)
    limits = finished.cost_model.limits(max_macs, max_params)
    with explained_failures():
        images, ranks = images or finished.searched_data(None), Distributed.join(device, workers)
        winner = finished.selection(images, ranks).select(target, margin, limits)
    if old and not out and path.exists() and Architecture.load(path) == old.architecture:
        log.info(
            "%s was derived from another search or under other conditions: replacing it.", path
        )
        force = True
    result = DerivedFile(**dict(winner.derived), path=str(path), search_hash=finished.identity)
    return _store(result, record, force, winner.inherited.to_bytes() if winner.inherited else None)


def derive_front(
    run: StrPath = "run",
    targets: tuple[float, float] | None = None,
    points: int = 6,
    table: Table | None = None,
    *,
    margin_percent: float | None = None,
    max_macs: float | None = None,
    max_params: float | None = None,
    measure: bool = True,
    data: StrPath | Data | None = None,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
) -> Front:
    """Derive a network at each of several budgets.

    Args:
        run: The folder of a finished search.
        targets: The lowest and the highest budget. By default, the search's range.
        points: How many budgets, spaced by ratio.
        table: Any table of the searched space. The other arguments are those of `derive`.

    Returns:
        The networks, from the fastest to the slowest.

    Raises:
        DensenasError: There is no range, or it lies outside the space's.
    """
    finished = FinishedSearch(run, table, measure)
    targets = targets or (None if finished.foreign else finished.header.target)
    if not targets or not 0 < targets[0] < targets[1] or not 2 <= points <= 50:
        raise DensenasError("A front needs --target-ms LO:HI, low to high, and 2 to 50 --points.")
    budgets = [float(f"{value:.4g}") for value in np.geomspace(*targets, points)]
    for budget in (budgets[0], budgets[-1]):
        finished.cost_model.check_target(budget, finished.margin(margin_percent))
    front = Front(
        points=tuple(
            derive(
                *(run, budget, table),
                margin_percent=margin_percent,
                max_macs=max_macs,
                max_params=max_params,
                measure=measure,
                data=data,
                device=device,
                workers=workers,
                force=force,
            )
            for budget in budgets
        )
    )
    front.save(finished.run.front)
    return front


def _store(result: DerivedFile, record: Path, force: bool, weights: bytes | None) -> DerivedFile:
    path = Path(result.path)
    if path.exists() and not force and Architecture.load(path) != result.architecture:
        raise DensenasError(f"{path} holds another network. Choose another --out, or use --force.")
    if weights:
        beside = path.with_suffix(".safetensors")
        kept = record.with_name(record.name.replace(".result.json", ".safetensors"))
        if beside.resolve() != kept.resolve():
            write_new(beside, weights, force)
        write_atomic(kept, weights)
    result.save(record)
    result.architecture.save(path)
    note_origin(path, record.with_name(record.name.replace(".result.json", ".json")))
    for warning in result.warnings:
        log.warning("%s", warning)
    return result
