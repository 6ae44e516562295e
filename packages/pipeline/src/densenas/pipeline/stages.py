"""What `densenas run` does: table, search, training, export and report, in one folder."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.sources.spaces import with_weights_of
from densenas.core.spaces.architecture import InputSize
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Record
from densenas.core.storage.run_folder import RunFolder, examples_folder
from densenas.core.storage.writing import StrPath
from densenas.core.time_limits import CLOSING_S, DENSE_SEARCH_SHARE, TABLE_SHARE
from densenas.data.dataset import Data
from densenas.data.sources import load_data
from densenas.export import Export, export
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.hosts.link import LinkError
from densenas.latency.measuring.devices import at_hand
from densenas.latency.measuring.measurement import seconds_for_measuring
from densenas.latency.measuring.verdict import check_pace
from densenas.latency.tables.work import building_s
from densenas.latency.timing.gpu.streams import release_training_memory
from densenas.pipeline.plan import Announcer
from densenas.pipeline.report.contents import RunContents
from densenas.pipeline.report.limits import what_limits
from densenas.pipeline.report.page import write_report
from densenas.pipeline.report.summary import warn_of_doubts
from densenas.pipeline.rivals import add_rival
from densenas.pipeline.spaces import SpaceRequest, space_for_run
from densenas.search.forecast import TABLE, Forecast, Recipes
from densenas.search.records import Rung, SearchResult
from densenas.search.registry import method_for
from densenas.search.settings import SearchSettings
from densenas.search.stage import Request, find_network
from densenas.train.engine.distributed import Distributed
from densenas.train.initial_weights import Start, find_start
from densenas.train.records import Goal, TrainSettings
from densenas.train.run import Run
from densenas.train.run_images import RunImages
from densenas.train.stage import train_network
from densenas.train.teachers.distillation import load_vetted, teacher_for
from densenas.train.teachers.onnx_network import OnnxFile

_QUICK_TABLE_S = 25.0


class PipelineResult(Record):
    """`export` is the engine if the table's backend builds one and its card is here, or the graph.

    `warnings` are those at the top of the report. `ladder` has the best pruned network at the
    budget and at fractions of it, and `advice` says what limits the accuracy, if the budget does
    not.
    """

    search: SearchResult
    train: Any  # A `TrainResult`, or a `DetectorResult`.
    export: Export
    files: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    ladder: tuple[Rung, ...] = ()
    advice: tuple[str, ...] = ()


@without_tf32()
def run(
    data: StrPath | Data,
    target_ms: float | tuple[float, float] | None = None,
    out: StrPath = "run",
    *,
    backend: BackendSettings | None = None,
    table: Table | None = None,
    space: StrPath | None = None,
    input_size: InputSize = None,
    channels: int | None = None,
    classes: int | None = None,
    search_settings: SearchSettings | None = None,
    train_settings: TrainSettings | None = None,
    max_minutes: float | None = None,
    teacher: StrPath | OnnxFile | None = None,
    rival: StrPath | OnnxFile | None = None,
    good: str | None = None,
    max_missed_percent: float | None = None,
    more_gpus: Sequence[int] = (),
    max_seconds: float | None = None,
    margin_percent: float | None = None,
    measure: bool = True,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
) -> PipelineResult:
    """From images and a budget to a trained, exported network. The same call continues a run.

    Args:
        data: The images, or what `load_data` takes.
        target_ms: The latency budget for one batch, or a range of them.
        out: The run's folder.
        backend: What to measure with. By default, the best runtime that is installed, on the CPU.
            For another device, make the call inside `latency.measuring_on`.
        table: A table to use, instead of choosing a space and measuring it.
        space: What `load_space` takes. By default, one is chosen for the images and the budget.
            With a `table`, other weights for its parent.
        input_size: One side, or (height, width). By default, the budget decides.
        channels: 1 for grey, 3 for colour. By default, those of the images.
        classes: Of the deployed network. By default, those of the images.
        search_settings: The search's recipe.
        train_settings: The training's recipe.
        max_minutes: The time for the whole run, with its table.
        teacher: A model for the winner to learn from, in place of its fine-tuned parent.
        rival: A model, a checkpoint or an ONNX file for the report to show as the one to beat.
        good: The class that passes. A finished run gets it without a new training.
        max_missed_percent: The share of the defects that may pass, which sets the threshold.
        more_gpus: Further cards, identical to the first, that share the work.
        max_seconds: The time to spend on sampling. By default it follows the amount of work.
        margin_percent: How far under the target to stay. By default 0 when measuring, and
            otherwise the table's stated error.
        measure: Time networks if the table's device is at hand.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.

    Returns:
        Each stage's result, the files written, and the warnings.

    Raises:
        DensenasError: A stage refuses its input, or `table` is given with what it already sets.
    """
    began_s = time.monotonic()
    deadline_s = max_minutes and began_s + 60 * max_minutes
    whole = Run(
        RunFolder(out), load_data(data), Distributed.join(device, workers), force, deadline_s
    )
    stages, ranks = replace(whole, deadline_s=deadline_s and deadline_s - CLOSING_S), whole.ranks
    # They are only needed after the search, which is too late to hear of a mistake.
    goal = Goal.parse({"good": good, "max_missed_percent": max_missed_percent}, "Settings")
    if good or (max_missed_percent and not whole.folder.model.exists()):
        whole.task.good_class(good, whole.data.class_names)
    models = {name: load_vetted(name, whole.data, ranks) for name in {teacher, rival} if name}
    guide = models[teacher] if teacher else None
    searching, training = _recipes(whole, search_settings, train_settings, target_ms)
    recipes, announce = Recipes(searching, training), Announcer(began_s, deadline_s)
    fps = (table.conditions if table else backend or BackendSettings()).fps
    check_pace(fps, searching.target and searching.target[1])
    shape = {"input_size": input_size, "channels": channels, "classes": classes}
    if table:
        _refuse_clashes(table, [key for key, value in shape.items() if value], backend)
        chosen = with_weights_of(space, table.space) if space else table.space
    else:
        asked = SpaceRequest(
            space, (input_size, channels, classes), recipes, backend or BackendSettings(), announce
        )
        chosen = ranks.decide(lambda: space_for_run(whole, asked))
    if guide:
        teacher_for(guide, whole.data, chosen.channels)
    if ranks.leads and not announce.announced and (force or not _has_begun(whole.folder)):
        announce(chosen.name, _forecast(whole, chosen, table, recipes, fps))
    if table is None:
        seconds = max_seconds or (_QUICK_TABLE_S if searching.effort == "quick" else None)
        table = ranks.decide(
            lambda: _measure(stages.within(TABLE_SHARE), chosen, backend, more_gpus, seconds)
        )
        chosen = table.space

    searching = (announce.pacing and announce.pacing.shortened) or searching
    share = method_for(chosen).TIME_SHARE
    searching = searching.replace(max_minutes=share * max_minutes) if max_minutes else searching
    request = Request(chosen, table, searching, measure, margin_percent, may_skip=True)
    found, inherited = find_network(stages.within(share), request)
    if max_minutes:
        share = 1 if found.figure("supernet_{}") is None else 1 - DENSE_SEARCH_SHARE
        training = training.replace(max_minutes=share * max_minutes)
    paced = replace(stages, deadline_s=stages.deadline_s or announce.end_of_training_s())
    trained = train_network(paced, _start(whole, found, inherited), training, guide, goal)
    release_training_memory()  # On every rank, as engines may be built on any of their cards.

    def finish() -> PipelineResult:
        exports = _export(whole, table, backend, measure)
        if other := rival or teacher:
            add_rival(whole, other, models[other], measure)
        folder, report, contents = whole.folder, write_report(out), RunContents(out)
        paths = [*(each.path for each in exports), examples_folder(Path(exports[0].path))]
        return PipelineResult(
            search=found,
            train=trained,
            export=exports[-1],
            files=tuple(
                map(str, [folder.table, folder.architecture, folder.model, *paths, report])
            ),
            warnings=warn_of_doubts(out),
            ladder=contents.ladder,
            advice=tuple(what_limits(contents)),
        )

    return ranks.decide(finish)


def _has_begun(run: RunFolder) -> bool:
    return run.holds_search or RunFolder(run.teacher).holds_training


def _forecast(
    run: Run, space: AnySpace, table: Table | None, recipes: Recipes, fps: float | None
) -> Forecast:
    if table:
        return method_for(table.space).forecast(run, recipes, table.total_ms)
    return method_for(space).forecast(run, recipes, None).after(TABLE, building_s(space, fps))


def _recipes(
    run: Run,
    searching: SearchSettings | None,
    training: TrainSettings | None,
    target_ms: float | tuple[float, float] | None,
) -> tuple[SearchSettings, TrainSettings]:
    """A GPU has time for more effort. A run that has begun keeps its own."""
    searching, training = searching or SearchSettings(), training or TrainSettings()
    if target_ms is not None:
        searching = searching.replace(target=target_ms, cost_weight=None)
    chosen = any(
        one.given.get(key) for one in (searching, training) for key in ("effort", "epochs", "steps")
    )
    if chosen or _has_begun(run.folder) or run.ranks.device.type == "cpu":
        return searching, training
    log.info("On a GPU, the default is --effort thorough.")
    return searching.replace(effort="thorough"), training


def _refuse_clashes(table: Table, clashes: list[str], backend: BackendSettings | None) -> None:
    clashes += [
        key
        for key, value in backend or ()
        if key not in ("gpu", "int8_form") and value not in (None, getattr(table.settings, key))
    ]
    if clashes:
        named = " and ".join(f"--{key.replace('_', '-')}" for key in clashes)
        raise DensenasError(
            f"--lut already sets the space and the backend. Remove {named}, or remove --lut."
        )


def _set_aside_unused_table(
    run: RunFolder, space: AnySpace, settings: BackendSettings | None
) -> None:
    """A table that no search came to use must not block the command that corrects the mistake."""
    if not run.own_table.exists() or run.holds_search:
        return
    old = Table.load(run.own_table)
    with open_backend(settings or BackendSettings()) as backend:
        changed = old.conditions.differences(backend.conditions)
        changed += old.conditions.frame_differences(backend.conditions)
    if changed or not (
        old.space.input_shapes == space.input_shapes and old.space.name == space.name
    ):
        kept = run.own_table.rename(run.own_table.with_stem(f"unused-lut-{old.content_hash[:8]}"))
        log.info("The table of an earlier attempt does not fit this run. It is kept as %s.", kept)


def _measure(
    run: Run,
    space: AnySpace,
    backend: BackendSettings | None,
    more_gpus: Sequence[int],
    max_seconds: float | None,
) -> Table:
    folder = run.folder
    _set_aside_unused_table(folder, space, backend)
    try:
        # Not the run's copy, which must stay as it is if the search refuses this table.
        return build_table(
            space,
            folder.own_table,
            backend,
            more_gpus=more_gpus,
            max_seconds=max_seconds,
            deadline_s=run.deadline_s,
            force=run.force,
        )
    except LinkError as error:
        if run.force or not (folder.holds_search and folder.table.exists()):
            raise
        log.warning("%s Until the device is needed, the run goes on with its table.", error)
        return Table.load(folder.table)


def _start(run: Run, found: SearchResult, inherited: Model | None) -> Start:
    """Only a run that continues reads the winner's weights from its folder."""
    if inherited:
        return Start.of_winner(run.folder, found.architecture, inherited)
    return run.ranks.decide(lambda: find_start(run.folder.path, None, None, None)[0])


def _export(run: Run, table: Table, backend: BackendSettings | None, measure: bool) -> list[Export]:
    """The graph for the table's backend, and then its engine, if it builds one and is at hand."""
    path, kind = run.folder.path, BACKENDS[table.conditions.backend]
    images = RunImages(path, run.data, str(run.ranks.device), run.ranks.workers)
    asked = (
        table.settings.replace(int8_form=backend.int8_form)
        if backend and backend.int8_form
        else None
    )
    engines = [kind.ENGINE_COMMAND] if kind.ENGINE_COMMAND and at_hand(table) else []
    return [
        export(
            file_format,
            path,
            settings=None if asked == table.settings else asked,
            max_seconds=seconds_for_measuring(run.deadline_s, for_verdict=True),
            images=images,
            measure=measure,
            force=run.force,
        )
        for file_format in (kind.FORMAT.command, *engines)
    ]
