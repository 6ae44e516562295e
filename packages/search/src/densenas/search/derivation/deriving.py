"""More architectures from a finished search, without training the supernet again."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from densenas.core.arch import Architecture
from densenas.core.distribution import Distribution
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath, short_hash
from densenas.core.layout import Layout
from densenas.core.model import load_tensors
from densenas.core.network import to_device
from densenas.core.progress import log
from densenas.core.run import RunFolder
from densenas.latency.table import Table
from densenas.search.data.images import Data
from densenas.search.data.loading import load_data
from densenas.search.derivation.budget import Deriver
from densenas.search.derivation.pricing import Pricing
from densenas.search.derivation.ranking import CandidateRanker
from densenas.search.derivation.records import DerivedFile, Front
from densenas.search.engine.distributed import Distributed
from densenas.search.supernet.model import Supernet
from densenas.search.supernet.records import SearchPlan, SupernetHeader
from densenas.search.supernet.search_data import SearchData


class _Finished:
    """A finished search, opened for deriving."""

    def __init__(self, path: StrPath, table: Table | None, measure: bool) -> None:
        self.run = run = RunFolder(path)
        if not run.supernet.exists():
            raise DensenasError(f"{run.path} holds no finished search. Run `search run` first.")
        self.plan = SearchPlan.load(run.search_settings)
        self.header, self.weights = load_tensors(run.supernet, SupernetHeader)
        own = Table.load(run.table) if self.plan.table_hash else None
        self.foreign = table is not None and table.content_hash != self.plan.table_hash
        self.pricing = Pricing(Layout(self.plan.space), table or own)
        self.measuring = self.pricing.can_measure(measure)

    def deriver(self, data: StrPath | Data | None, device: str | None) -> Deriver:
        plan, settings = self.plan, self.plan.settings
        if (source := plan.data.source if data is None else data) is None:
            raise DensenasError("The search's data came from Python. Pass it again as `data`.")
        data = load_data(source)
        if data.train.fingerprint != plan.data.train_fingerprint:
            raise DensenasError(
                f"The training images are not those that {self.run.path} was searched on. Give "
                "--data the same images."
            )
        split, ranks = SearchData(data, plan.space, settings), Distributed.join(device).alone
        supernet = Supernet(split.layout, settings)
        supernet.load_state_dict(self.weights)
        to_device(supernet, ranks.device)
        feeds = split.feeds(self.header.preprocessing, ranks)
        ranker = CandidateRanker(
            supernet, *feeds, split.class_names, plan.total_steps * settings.batch_size
        )
        logits = np.array(self.header.alpha), np.array(self.header.beta)
        distribution = Distribution(self.pricing.layout, *logits)
        return Deriver(distribution, self.pricing, ranker, settings.candidates, self.measuring)

    def margin(self, given_percent: float | None) -> float:
        return self.pricing.margin_percent(given_percent, self.measuring)

    def check(self, target: float, margin_percent: float) -> None:
        self.pricing.check_target(target, margin_percent)
        searched = None if self.foreign else self.header.target
        if searched and not 0.9 * searched[0] <= target <= 1.1 * searched[1]:
            log.warning(
                "The supernet was trained for %.4g to %.4g, so it judges networks at %.4g less "
                "well. A search with a LO:HI target covers a range.",
                *(*searched, target),
            )

    def path_for(self, target: float | None, extras: Sequence[str] = ()) -> Path:
        table = self.pricing.table
        budget = f"{target:g}{'ms' if table else 'mmacs'}" if target else "viterbi"
        device = [table.content_hash[:8]] if table and self.foreign else []
        return self.run.derived / f"{'-'.join([budget, *extras, *device])}.json"


def searched_target(run: StrPath) -> tuple[float, float] | None:
    """The target that a search was given."""
    path = RunFolder(run).search_settings
    if not path.exists():
        raise DensenasError(f"{run} holds no search. Run `search run` first.")
    return SearchPlan.load(path).settings.target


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
    force: bool = False,
) -> DerivedFile:
    """The best network for `target`, by default the search's own, under any table of the space."""
    finished = _Finished(run, table, measure)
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
    stamp = finished.header.model_dump_json()
    result = DerivedFile.load(record) if record.exists() and not force else None
    if result is None or result.search_hash != short_hash(stamp):
        limits = finished.pricing.limits(max_macs, max_params)
        derived, _ = finished.deriver(data, device).derive(target, margin, limits)
        result = DerivedFile(**dict(derived), path=str(path), search_hash=short_hash(stamp))
    return _store(result.replace(path=str(path)), record, force)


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
    force: bool = False,
) -> Front:
    """A network at each of `points` budgets across `targets`, by default the search's range."""
    finished = _Finished(run, table, measure)
    targets = targets or (None if finished.foreign else finished.header.target)
    if not targets or not 0 < targets[0] < targets[1] or not 2 <= points <= 50:
        raise DensenasError("A front needs --target-ms LO:HI, low to high, and 2 to 50 --points.")
    budgets = [float(f"{value:.4g}") for value in np.geomspace(*targets, points)]
    for budget in (budgets[0], budgets[-1]):
        finished.pricing.check_target(budget, finished.margin(margin_percent))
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
                force=force,
            )
            for budget in budgets
        )
    )
    front.save(finished.run.front)
    return front


def _store(result: DerivedFile, record: Path, force: bool) -> DerivedFile:
    path = Path(result.path)
    if path.exists() and not force and Architecture.load(path) != result.architecture:
        raise DensenasError(f"{path} holds another network. Choose another --out, or use --force.")
    result.save(record)
    result.architecture.save(path)
    for warning in result.warnings:
        log.warning("%s", warning)
    return result
