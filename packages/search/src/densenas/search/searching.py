"""A search from start to finish, in its run folder."""

import shutil
from functools import partial
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.networks.allocator import keeping_freed_memory
from densenas.core.networks.tensor_files import tensor_bytes
from densenas.core.sources.model_header import Preprocessing
from densenas.core.sources.spaces import with_weights_of
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath, write_atomic
from densenas.latency.measuring.measurement import seconds_for_measuring
from densenas.latency.tables.table import Table, table_of
from densenas.search.data.dataset import Data
from densenas.search.data.feed import preprocessing_for
from densenas.search.data.loading import load_data, suitable_space
from densenas.search.data.seen import Seen
from densenas.search.derivation.budget import Deriver
from densenas.search.derivation.diagnosis import diagnose
from densenas.search.derivation.pricing import Pricing
from densenas.search.derivation.ranking import CandidateRanker
from densenas.search.derivation.records import SearchResult
from densenas.search.derivation.viterbi import viterbi
from densenas.search.engine.distributed import Distributed, RankFeed
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.loop import CHECKPOINT_SECONDS, History, run_schedule
from densenas.search.engine.schedule import count_steps, end_of, wanted_steps
from densenas.search.engine.stages import data_records, has_more_time, hold, set_aside, settle_plan
from densenas.search.engine.trial import settle_augmentation
from densenas.search.methods import method_for
from densenas.search.methods.base import Method, Setup
from densenas.search.skipping import Shortcut
from densenas.search.supernet.records import SearchPlan, SupernetHeader
from densenas.search.supernet.search_data import SearchData
from densenas.search.supernet.settings import SearchSettings
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.search.training.records import TrainPlan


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
    deadline_s: float | None = None,
    may_skip: bool = False,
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
        deadline_s: A reading of `time.monotonic` to finish by. A stored schedule keeps its length.
        may_skip: If the time is too short for a search to pay, take the largest network that fits.
        parent: Weights of the same shapes as the table's parent, to search inside instead.

    Returns:
        The network, its latency and the history of the search.

    Raises:
        DensenasError: The target is outside the space's range, or `out` was started with different
            settings.
    """
    settings, run = settings or SearchSettings(), RunFolder(out)
    table, space = (costs, costs.space) if isinstance(costs, Table) else (None, costs)
    space = with_weights_of(parent, space) if parent else space
    pricing = Pricing(Encoding(space), table)
    ranks = Distributed.join(device, workers)
    measuring = ranks.decide(lambda: pricing.can_measure(measure))
    margin = pricing.margin_percent(margin_percent, measuring)
    target = _resolve_target(settings, pricing, margin)
    if data is None:
        log.warning(
            "No --data was given, so the bundled Fashion-MNIST sample is fitted to %s input. "
            "That tries the tools out; for a network that suits your images, search on those.",
            space.input_shape,
        )
    data = load_data("sample" if data is None else data)
    begun, taught = ranks.decide(lambda: (None, None) if force else _plans_begun(run))
    data = data if force else data.split_as(data_records(run))
    if taught and not begun:
        data = data.grouped_as(taught.data.grouping)
    if taught and not taught.data.by_groups and data.by_groups and not data.reading.names_groups:
        data = data.split_by_copies()  # An earlier release stopped before it stored its plan.
    if not begun:  # Now, and not after the training.
        Seen.of(data.train).new_among(data.test, "would be trained on")
    if table:
        table.check_fits(space.adapt(classes=len(data.class_names)))
        if table.int8_notice:
            log.warning("%s", table.int8_notice)
    if earlier := begun or taught:
        settings = settings.continuing(earlier.settings)
    method = method_for(space)
    settings = method.begin(run, settings, suitable_space(data) != "small", force)

    with hold(run, ranks), explained_failures(), keeping_freed_memory():
        starved = any(plan.cut_short for plan in (begun, taught) if plan)
        if begun and starved and has_more_time(begun.settings, settings):
            ranks.decide(lambda: _start_again(run))
            taught = None
        end_s, split = (
            end_of(settings, deadline_s),
            SearchData(data, space, settings, begun.data if begun else None, method.start),
        )
        preprocessing = preprocessing_for(
            split.training,
            space.input_shape,
            settings.crop_fraction,
            split.pixel_range,
            method.start,
            begun.resizes_with(method.start) if begun else None,
        )
        settings, trial = settle_augmentation(
            settings, split.training, split.class_names, preprocessing, method.start, ranks, end_s
        )
        split.settings = settings
        preprocessing = preprocessing.replace(crop_fraction=settings.crop_fraction or None)
        feeds = split.feeds(preprocessing, ranks)

        def alone() -> tuple[RankFeed, RankFeed]:
            return feeds if ranks.size == 1 else split.feeds(preprocessing, ranks.alone)

        setup = Setup(split, pricing, target, feeds, alone, device, end_s)
        shortcut = Shortcut(method, setup, target[1], margin) if target else None

        def total_steps() -> int:
            if may_skip and shortcut and end_s and not taught and shortcut.is_better(end_s):
                return 0
            recipe = settings if method.FILLS_TIME else settings.replace(max_minutes=None)
            return count_steps(recipe, feeds[0], partial(method.trainer, setup), end_s)

        table_hash = table.content_hash if table else None
        if ranks.leads and not force:
            _protect_table(run, table_hash)
        plan = settle_plan(
            SearchPlan(
                data=data.record(),
                space=space,
                table_hash=table_hash,
                settings=settings,
                wanted_steps=wanted_steps(settings, feeds[0]),
                trial=trial or (begun and begun.trial),
                interpolation=preprocessing.interpolation,
            ),
            run.search_settings,
            run.search_products,
            force,
            total_steps,
            ranks,
        )
        if finished := ranks.decide(
            lambda: run.search_result.exists() and SearchResult.load(run.search_result)
        ):
            result = finished
            if (margin_percent or 0) > result.margin_percent and result.target:
                raise DensenasError(
                    f"{run.path} is finished, with a margin of {result.margin_percent:.1f}%. For "
                    "another, run `search derive --margin`."
                )
        else:
            if ranks.leads and table:
                table.save(run.table)
            elif ranks.leads:
                run.table.unlink(missing_ok=True)
            if shortcut and not plan.total_steps:
                result = ranks.decide(
                    lambda: shortcut.take(run, preprocessing, measuring, deadline_s)
                )
            else:
                task = method.trainer(setup, plan.total_steps)
                log.info("Searching on %s for %d steps.", ranks.device, plan.total_steps)
                history = run_schedule(
                    task, "search", ranks, run.search_checkpoint, checkpoint_seconds, tensorboard
                )

                def conclude() -> SearchResult:
                    images = plan.total_steps * settings.batch_size
                    ranker = method.RANKER(task.supernet, *alone(), split.class_names, images)
                    distribution = task.arch_params.distribution()
                    deriver = method.DERIVER(
                        distribution, pricing, ranker, settings.candidates, measuring, deadline_s
                    )
                    return _conclude(run, method, task, deriver, margin, preprocessing, history)

                result = ranks.decide(conclude)
    for warning in result.warnings:
        log.warning("%s", warning)
    return result


def _plans_begun(run: RunFolder) -> tuple[SearchPlan | None, TrainPlan | None]:
    """Those of the search and of its parent's fine-tuning, if they have anything to continue."""
    teacher = RunFolder(run.teacher)
    return (
        SearchPlan.load(run.search_settings) if run.holds_search else None,
        TrainPlan.load(teacher.train_settings) if teacher.holds_training else None,
    )


def _start_again(run: RunFolder) -> None:
    """All that came of the search goes with it, apart from the copy of its pretrained network."""
    stages = [run.search_settings, *run.search_products, run.train_settings, *run.train_products]
    folders = [run.teacher, run.derived, run.compare]
    earlier = set_aside(run, [*stages, *folders, *run.exports, run.report, run.table], [])
    if (parent := RunFolder(earlier.teacher).initial).exists():
        run.teacher.mkdir()
        shutil.copy(parent, run.teacher)


def _protect_table(run: RunFolder, table_hash: str | None) -> None:
    """A table in a folder that holds no search is the user's own, and no run's copy."""
    found = None if run.search_settings.exists() else table_of(run)
    if found and found.content_hash != table_hash:
        raise DensenasError(f"{run.table} is another table. Choose another --out, or use --force.")


def _resolve_target(
    settings: SearchSettings, pricing: Pricing, margin_percent: float
) -> tuple[float, float] | None:
    if settings.cost_weight is not None:
        return None
    if settings.target:
        for end in settings.target:
            pricing.check_target(end, margin_percent)
        return settings.target
    typical = Distribution(pricing.encoding).mean(pricing.near(None))
    typical = float(f"{max(typical, 1.01 * pricing.lowest / (1 - margin_percent / 100)):.3g}")
    log.info(
        "No target was given, so it is %g %s, that of an average network. The space spans %.3g "
        "to %.3g.",
        *(typical, pricing.unit, pricing.lowest, pricing.highest),
    )
    return typical, typical


def _conclude(
    run: RunFolder,
    method: Method[Any],
    task: SupernetTrainer,
    deriver: Deriver,
    margin_percent: float,
    preprocessing: Preprocessing,
    history: History,
) -> SearchResult:
    settings, distribution, target = task.settings, deriver.distribution, task.target
    header = SupernetHeader(
        alpha=task.arch_params.alpha.tolist(),
        beta=task.arch_params.beta.tolist(),
        target=target,
        preprocessing=preprocessing,
        channel_order=task.channel_order,
    )
    write_atomic(run.supernet, tensor_bytes(header, task.supernet.state_dict()))
    derived, scores, network = (
        deriver.derive(target[1], margin_percent) if target else deriver.derive(None)
    )
    assert scores is not None and isinstance(deriver.ranker, CandidateRanker)
    if settings.paths == "all":
        scores = deriver.ranker.dense(distribution)
    plain_cost = None if target else deriver.pricing.of(viterbi(distribution))
    signs = diagnose(
        scores,
        settings.balance,
        task.decided if task.STARTS_UNDECIDED else (1.0, 1.0),
        deriver.pricing,
        plain_cost,
        task.cost_share,
    )
    derived = derived.replace(warnings=(*signs, *derived.warnings))
    result = SearchResult(**dict(derived), supernet_top1=scores.top1, history=tuple(history))
    if model := method.inherited_model(run, derived.architecture, network):
        model.save(run.initial)
    if deriver.measuring and deriver.pricing.table:
        seconds = seconds_for_measuring(deriver.deadline_s) / 5
        method.time_teacher(run, deriver.pricing.table, seconds)
    result.save_in(run)
    run.search_checkpoint.unlink()
    return result
