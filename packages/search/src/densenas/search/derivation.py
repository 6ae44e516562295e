"""More architectures from a finished search, without repeating it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.run_folder import RunFolder, note_origin
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath, write_atomic, write_new
from densenas.data.sets.dataset import Data
from densenas.latency.tables.table import Table
from densenas.search.finished import FinishedSearch
from densenas.search.records import DerivedFile, Front, SearchPlan
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.failures import explained_failures

# By default, a front reaches down to this share of a search's only budget.
_FRONTS_LOWEST_SHARE = 0.25


def _still_holds(finished: FinishedSearch, old: DerivedFile, target: float | None) -> bool:
    """Whether deriving now would answer the question that `old` did."""
    table = finished.cost_model.table
    return (
        old.search_hash == stored_identity(finished.run.supernet)
        and old.target == target
        and (old.measurement is not None) == finished.measuring
        and (not table or math.isclose(old.predicted_ms or 0, table.total_ms(old.architecture)))
    )


def _checked_target(
    finished: FinishedSearch, target: float | None, margin_percent: float | None
) -> float | None:
    """By default, the search's own."""
    if target is None and finished.target:
        if finished.foreign:
            raise DensenasError("The search's target was for another table. Give --target-ms.")
        target = finished.target[1]
    if target is None:
        return None
    finished.cost_model.check_target(target, finished.margin(margin_percent))
    # Pruning trained nothing for a budget, so it judges all of them alike.
    searched = None if finished.foreign or finished.space.parent_name else finished.target
    if searched and not 0.9 * searched[0] <= target <= 1.1 * searched[1]:
        log.warning(
            "The search was for %.4g to %.4g, so it judges networks at %.4g less "
            "well. A search with a LO:HI target covers a range.",
            *(*searched, target),
        )
    return target


def _path_for(finished: FinishedSearch, target: float | None, extras: Sequence[str]) -> Path:
    table = finished.cost_model.table
    budget = f"{target:g}{'ms' if table else 'mmacs'}" if target else "viterbi"
    device = [table.content_hash[:8]] if table and finished.foreign else []
    return finished.run.derived / f"{'-'.join([budget, *extras, *device])}.json"


def _usual_range(finished: FinishedSearch, margin_percent: float) -> tuple[float, float] | None:
    """That of the search. For a single budget, from there down, as far as the space reaches."""
    if finished.foreign or not finished.target:
        return None
    (low, high), cost_model = finished.target, finished.cost_model
    if low < high:
        return low, high
    room = 1.1 / (1 - margin_percent / 100)
    high = min(high, room * cost_model.highest)
    return max(_FRONTS_LOWEST_SHARE * high, room * cost_model.lowest), high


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

    A run that only fine-tuned its parent measures and prepares the subnets first, once.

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
    target = _checked_target(finished, target, margin_percent)
    margin = finished.margin(margin_percent) if target else 0.0
    ranks = Distributed.join(device, workers)
    finished.prepare(data, ranks)
    options = {"margin": margin_percent, "macs": max_macs, "params": max_params}
    extras = [f"{name}{value:.10g}" for name, value in options.items() if value is not None]
    default = _path_for(finished, target, extras if measure else [*extras, "predicted"])
    path = Path(out) if out else default
    # What was derived is kept beside the default path, so that asking again costs nothing.
    record = default.with_name(f"{default.stem}.result.json")
    old = DerivedFile.load(record) if record.exists() and not force else None
    images = None if data is None else finished.searched_data(data)
    kept = default.with_suffix(".safetensors")
    if (table := finished.cost_model.table) and table.content_hash != finished.plan.table_hash:
        table.save(default.with_name(f"{default.stem}.lut.json"))  # For the training to keep.
    if old and _still_holds(finished, old, target) and (kept.exists() or not old.parent):
        weights = kept.read_bytes() if old.parent else None
        return _store(old.replace(path=str(path)), record, force, weights)
    limits = finished.cost_model.limits(max_macs, max_params)
    with explained_failures():
        selection = finished.selection(images or finished.searched_data(None), ranks)
        winner = selection.select(target, margin, limits)
    if old and not out and path.exists() and Architecture.load(path) == old.architecture:
        log.info(
            "%s was derived from another search or under other conditions: replacing it.", path
        )
        force = True
    identity = stored_identity(finished.run.supernet)
    result = DerivedFile(**dict(winner.derived), path=str(path), search_hash=identity)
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
        targets: The lowest and the highest budget. By default, the search's range, or from a
            quarter of its only budget up to that.
        points: How many budgets, spaced by ratio.
        table: Any table of the searched space. The other arguments are those of `derive`.

    Returns:
        The networks, from the fastest to the slowest.

    Raises:
        DensenasError: There is no range, or it lies outside the space's.
    """
    finished = FinishedSearch(run, table, measure)
    targets = targets or _usual_range(finished, finished.margin(margin_percent))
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
