"""A search from start to finish, in its run folder."""

import shutil
from dataclasses import dataclass, replace

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.sources.spaces import with_weights_of
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.data.released_splits import split_as, splits_like
from densenas.data.sets.dataset import Data
from densenas.data.sets.leakage import Seen
from densenas.data.sources import has_photos, load_data
from densenas.latency.tables.table import Table, table_of
from densenas.search.records import SearchPlan, SearchResult
from densenas.search.registry import method_for
from densenas.search.select.budget import Selection
from densenas.search.select.candidates import Candidates
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem, searched_data
from densenas.search.settings import SearchSettings
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.failures import explained_failures
from densenas.train.engine.loop import CHECKPOINT_SECONDS
from densenas.train.engine.plans import data_records, set_aside
from densenas.train.engine.recipe import SETTLED_ONCE
from densenas.train.records import TrainPlan
from densenas.train.run import Run
from densenas.train.tasks.results import Score, Scores
from densenas.train.trial.augmentation import settle_preprocessing


@dataclass(frozen=True)
class Request:
    """The arguments of `search` that are not those of its run, and what a run's plan adds.

    `steps` take the place of the recipe's. With `subnets`, the whole parent is the result.
    """

    space: AnySpace
    table: Table | None
    settings: SearchSettings
    measure: bool = True
    margin_percent: float | None = None
    steps: int | None = None
    subnets: AnySpace | None = None
    measuring_s: float | None = None


@without_tf32()
def search(
    costs: Table | AnySpace,
    data: StrPath | Data | None = None,
    settings: SearchSettings | None = None,
    out: StrPath = "run",
    *,
    measure: bool = True,
    margin_percent: float | None = None,
    tensorboard: bool = False,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    parent: StrPath | None = None,
) -> SearchResult:
    """Search for an architecture, and write `arch.json`.

    The same call continues an interrupted search, and returns a finished one's result.

    Args:
        costs: A table, whose space is searched, or a bare space to search on MACs.
        data: The images, or what `load_data` takes. By default, the bundled sample.
        settings: The target and the recipe.
        out: The run's folder.
        measure: Time networks if the table's device is at hand.
        margin_percent: How far under the target to stay. By default 0 when measuring, and
            otherwise the table's stated error.
        tensorboard: Also write TensorBoard logs into the run's folder.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.
        checkpoint_seconds: The longest time between two checkpoints.
        parent: Weights of the same shapes as the table's parent, to search inside instead.

    Returns:
        The network, its latency and the history of the search.

    Raises:
        DensenasError: The target is outside the space's range, or `out` was started with different
            settings.
    """
    table, space = (costs, costs.space) if isinstance(costs, Table) else (None, costs)
    space = with_weights_of(parent, space) if parent else space
    if data is None:
        log.warning(
            "No --data was given, so the bundled Fashion-MNIST sample is fitted to %s input. "
            "That tries the tools out; for a network that suits your images, search on those.",
            space.input_shape,
        )
    images, ranks = load_data("sample" if data is None else data), Distributed.join(device, workers)
    run = Run(RunFolder(out), images, ranks, force, tensorboard, checkpoint_seconds)
    request = Request(space, table, settings or SearchSettings(), measure, margin_percent)
    begun, taught = (None, None) if force or not ranks.leads else _plans_begun(run.folder)
    was_cut_short = begun and begun.total_steps and any(p.cut_short for p in (begun, taught) if p)
    if begun and was_cut_short and request.settings.has_more_time_than(begun.settings):
        start_again(run)
    return find_network(run, request)[0]


def find_network(run: Run, request: Request) -> tuple[SearchResult, Model | None]:
    """The result. One that was found just now comes with any weights that it inherits."""
    folder, ranks, method = run.folder, run.ranks, method_for(request.space)
    cost_model = CostModel(Encoding(request.space), request.table)
    measuring = ranks.decide(lambda: cost_model.can_measure(request.measure))
    margin = cost_model.margin_percent(request.margin_percent, measuring)
    target = _resolve_target(request.settings, cost_model, margin)
    problem, wanted = _posed(run, request, cost_model, target, measuring)

    def steps() -> int:
        return 0 if request.subnets else request.steps or method.steps(problem, usual=False)

    def chosen(candidates: Candidates | None) -> tuple[SearchResult, Model | None]:
        selection = Selection(candidates or method.whole(problem), cost_model, measuring)
        return _select(problem, replace(selection, max_seconds=request.measuring_s), margin)

    with run.held():
        if ranks.leads and not run.force:
            _protect_table(folder, wanted.table_hash)
        plan = run.settle(wanted, folder.search_settings, folder.search_products, steps)
        found = ranks.decide(lambda: _finished(folder, request.margin_percent))
        if found is None:
            ranks.decide(lambda: _keep_table(folder, request.table))
            candidates = method.search(problem, plan.total_steps) if plan.total_steps else None
            found = ranks.decide(lambda: chosen(candidates))
    for warning in found[0].warnings:
        log.warning("%s", warning)
    return found


def _posed(
    run: Run,
    request: Request,
    cost_model: CostModel,
    target: tuple[float, float] | None,
    measuring: bool,
) -> tuple[Problem, SearchPlan]:
    """The images, the recipe and the preprocessing. A search that has begun keeps its own."""
    method, ranks = method_for(request.space), run.ranks
    begun, taught = ranks.decide(lambda: (None, None) if run.force else _plans_begun(run.folder))
    data, earlier = _checked_data(run, request, begun, taught), begun or taught
    kept = earlier.settings.values_of(SETTLED_ONCE) if earlier else None
    photos = has_photos(data)
    settings = request.settings.resolved(
        kept, None, method.PRESET, photos, ranks.is_one_cpu, run.task.RECIPES
    )
    parent = method.parent(run)
    images = searched_data(data, settings, parent, begun.validation if begun else None)
    inner = replace(run, data=images)
    with explained_failures():
        settings, preprocessing, trial = settle_preprocessing(
            inner, settings, images.train, request.space.input_shape, parent, begun, images.train
        )
    problem = Problem(inner, settings, cost_model, target, preprocessing, parent, measuring)
    return problem, SearchPlan(
        data=data.record(),
        space=request.space,
        table_hash=request.table.content_hash if request.table else None,
        settings=settings,
        subnets=request.subnets,
        wanted_steps=method.steps(problem, usual=True),
        trial=trial or (begun and begun.trial),
        interpolation=preprocessing.interpolation,
        even_channels=True,
        validation=None if settings.max_classes else data.train.marks_of_all_but(images.train),
    )


def _keep_table(run: RunFolder, table: Table | None) -> None:
    if table:
        table.save(run.table)
    else:
        run.table.unlink(missing_ok=True)


def _checked_data(
    run: Run, request: Request, begun: SearchPlan | None, taught: TrainPlan | None
) -> Data:
    """A search that has begun keeps its split. A new one is refused if its test would leak."""
    data = run.data
    if begun:
        data = split_as(data, [begun.data])
    elif taught:
        data = split_as(next(splits_like(taught.data, data), data), data_records(run.folder))
    else:
        Seen.of(data.train).new_among(data.test, "would be trained on")
    if data.train.fitted(request.space) != request.space:
        raise DensenasError(
            f"These images have {data.train.LABELS}, and the space '{request.space.name}' is for "
            "classifiers. Give them to `latency build-lut --data` for a table of their own."
        )
    if table := request.table:
        table.check_fits(request.space.adapt(classes=len(data.class_names)))
        if table.int8_notice:
            log.warning("%s", table.int8_notice)
    return data


def _plans_begun(run: RunFolder) -> tuple[SearchPlan | None, TrainPlan | None]:
    """Those of the search and of its parent's fine-tuning, if they have anything to continue."""
    teacher = RunFolder(run.teacher)
    return (
        SearchPlan.load(run.search_settings) if run.holds_search else None,
        TrainPlan.load(teacher.train_settings) if teacher.holds_training else None,
    )


def start_again(run: Run) -> None:
    """All that came of the search is set aside, apart from the copy of its pretrained network."""
    own = run.folder
    stages = [own.search_settings, *own.search_products, own.train_settings, *own.train_products]
    others = [own.teacher, own.derived, own.compare, own.report, own.table, own.plan]
    with run.held():
        earlier = set_aside(own, [*stages, *others, *own.exports], [])
        if (parent := RunFolder(earlier.teacher).initial).exists():
            own.teacher.mkdir()
            shutil.copy(parent, own.teacher)


def _protect_table(run: RunFolder, table_hash: str | None) -> None:
    """A table in a folder that holds no search is the user's own, and no run's copy."""
    found = None if run.search_settings.exists() else table_of(run)
    if found and found.content_hash != table_hash:
        raise DensenasError(f"{run.table} is another table. Choose another --out, or use --force.")


def _resolve_target(
    settings: SearchSettings, cost_model: CostModel, margin_percent: float
) -> tuple[float, float] | None:
    if settings.cost_weight is not None:
        return None
    if settings.target:
        for end in settings.target:
            cost_model.check_target(end, margin_percent)
        return settings.target
    typical = Distribution(cost_model.encoding).mean(cost_model.near(None))
    typical = float(f"{max(typical, 1.01 * cost_model.lowest / (1 - margin_percent / 100)):.3g}")
    log.info(
        "No target was given, so it is %g %s, that of an average network. The space spans %.3g "
        "to %.3g.",
        *(typical, cost_model.unit, cost_model.lowest, cost_model.highest),
    )
    return typical, typical


def _finished(
    folder: RunFolder, margin_percent: float | None
) -> tuple[SearchResult, Model | None] | None:
    if not folder.search_result.exists():
        return None
    result = SearchResult.load(folder.search_result)
    if (margin_percent or 0) > result.margin_percent and result.target:
        raise DensenasError(
            f"{folder.path} is finished, with a margin of {result.margin_percent:.1f}%. For "
            "another, run `search derive --margin`."
        )
    return result, None


def _near_chance(scores: Scores, balanced: bool) -> list[str]:
    if not (figures := scores.near_chance(balanced)):
        return []
    return [
        f"The search's networks are near chance ({figures}), so this architecture means nothing. "
        "Search for more epochs, and check the labels."
    ]


def _select(
    problem: Problem, selection: Selection, margin_percent: float
) -> tuple[SearchResult, Model | None]:
    run, candidates = problem.run, selection.candidates
    winner = (
        selection.select(problem.target[1], margin_percent)
        if problem.target
        else selection.select(None)
    )
    scores = candidates.scores or winner.scores
    doubts = _near_chance(scores, problem.settings.balance) if scores else []
    score = scores.score if scores else Score()
    result = SearchResult(
        **dict(winner.derived)
        | {"warnings": (*doubts, *candidates.warnings, *winner.derived.warnings)},
        supernet_top1=score.top1,
        supernet_map50=score.map50,
        history=tuple(candidates.history),
    )
    if winner.inherited:
        winner.inherited.network.cpu()  # Other ranks get it, and have other cards.
        winner.inherited.save(run.folder.initial)
    result.save_in(run.folder)
    run.folder.search_checkpoint.unlink(missing_ok=True)
    return result, winner.inherited
