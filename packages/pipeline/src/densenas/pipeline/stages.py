"""What `densenas run` does: table, search, training, export and report, in one folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.spaces.architecture import InputSize
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Record
from densenas.core.storage.run_folder import RunFolder, examples_folder
from densenas.core.storage.writing import StrPath
from densenas.data.sets.dataset import Data
from densenas.export import Export, export
from densenas.label.teaching import renames
from densenas.label.training_data import labelled_data, with_unlabelled
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.hosts.link import LinkError
from densenas.latency.measuring.devices import at_hand
from densenas.latency.measuring.measurement import seconds_for_measuring
from densenas.latency.measuring.verdict import check_pace
from densenas.latency.timing.gpu.streams import release_training_memory
from densenas.pipeline.plan import Limits, RunPlan
from densenas.pipeline.planning import Flags, plan_for
from densenas.pipeline.report.page import write_report
from densenas.pipeline.report.summary import warn_of_doubts
from densenas.pipeline.rivals import add_rival
from densenas.search.records import SearchResult
from densenas.search.settings import SearchSettings
from densenas.search.stage import Request, find_network
from densenas.train.engine.distributed import Distributed
from densenas.train.evaluation.operating_point import checked
from densenas.train.initial_weights import Start, find_start
from densenas.train.records import Goal, TrainSettings
from densenas.train.run import Run
from densenas.train.run_images import RunImages
from densenas.train.stage import train_network
from densenas.train.teachers.distillation import load_vetted, teacher_for
from densenas.train.teachers.predictor import load_predictor


class PipelineResult(Record):
    """`export` is the engine if the table's backend builds one and its card is here, or the graph.

    `warnings` are those at the top of the report.
    """

    search: SearchResult
    train: Any  # A `TrainResult`, or a `DetectorResult`.
    export: Export
    files: tuple[str, ...]
    warnings: tuple[str, ...] = ()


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
    teacher: StrPath | ModelFile | None = None,
    keep: Sequence[str] = (),
    unlabelled: StrPath | None = None,
    rival: StrPath | ModelFile | None = None,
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
        max_minutes: About how long the whole run may take, with its table.
        teacher: A model for the winner to learn from, in place of its fine-tuned parent. It
            labels `data`, if that is images or videos without labels.
        keep: The classes that the teacher labels. By default, all that it has. `vehicle=car+bus`
            makes one class of several.
        unlabelled: Further images or videos to train on. The teacher labels them, or else the
            labels of `data` are spread to them.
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
        DensenasError: A stage refuses its input, `max_minutes` is too short, or `table` is given
            with what it already sets.
    """
    folder, ranks = RunFolder(out), Distributed.join(device, workers)
    images = labelled_data(data, teacher, keep, folder, ranks, force)
    if unlabelled:
        images = with_unlabelled(
            images, unlabelled, folder.labels, teacher=teacher, device=device, force=force
        )
    whole = Run(folder, images, ranks, force)
    goal = _checked_goal(whole, good, max_missed_percent)
    # A teacher whose classes were renamed has taught all that it can, by labelling.
    guide = load_vetted(teacher, whole.data, ranks) if teacher and not renames(keep) else None
    other = load_vetted(rival, whole.data, ranks) if rival and rival != teacher else guide
    searching, training = search_settings or SearchSettings(), train_settings or TrainSettings()
    if target_ms is not None:
        searching = searching.replace(target=target_ms, cost_weight=None)
    fps = (table.conditions if table else backend or BackendSettings()).fps
    check_pace(fps, searching.target and searching.target[1])
    if table:
        shape = {"input_size": input_size, "channels": channels, "classes": classes}
        _refuse_clashes(table, [key for key, value in shape.items() if value], backend)
    flags = Flags(
        space=space,
        shape=(input_size, channels, classes),
        searching=searching,
        training=training,
        backend=backend or BackendSettings(),
        table=table,
        margin_percent=margin_percent,
        limits=Limits(max_minutes, max_seconds, fps),
        inspects=goal != Goal(),
    )

    plan = ranks.decide(lambda: plan_for(whole, flags))
    if guide:
        teacher_for(guide, whole.data, plan.space.channels)
    used = table or ranks.decide(lambda: _measure(whole, plan, backend, more_gpus))
    found, inherited = find_network(whole, _request(plan, flags, used, measure))
    steps = plan.training.other_steps if plan.training else None
    trained = train_network(whole, _start(whole, found, inherited), training, guide, goal, steps)
    release_training_memory()  # On every rank, as engines may be built on any of their cards.

    def finish() -> PipelineResult:
        exports = _export(whole, used, backend, measure, plan.waiting_s)
        if name := rival or teacher:
            add_rival(whole, name, other or load_predictor(name), measure)
        report = write_report(out)
        paths = [*(each.path for each in exports), examples_folder(Path(exports[0].path))]
        files = folder.table, folder.architecture, folder.model, *paths, report
        return PipelineResult(
            search=found,
            train=trained,
            export=exports[-1],
            files=tuple(map(str, files)),
            warnings=warn_of_doubts(out),
        )

    return ranks.decide(finish)


def _checked_goal(run: Run, good: str | None, max_missed_percent: float | None) -> Goal:
    """It is only needed after the search, which is too late to hear of a mistake."""
    goal = Goal.parse({"good": good, "max_missed_percent": max_missed_percent}, "Settings")
    if good or (max_missed_percent and not run.folder.model.exists()):
        checked(goal, run.data)
    return goal


def _request(plan: RunPlan, flags: Flags, table: Table, measure: bool) -> Request:
    """A table that was measured for INT8 may have changed the space's layers."""
    settings = flags.searching
    if plan.effort and not settings.effort:
        settings = settings.replace(effort=plan.effort)
    return Request(
        plan.space if flags.table else table.space,
        table,
        settings,
        measure,
        flags.margin_percent,
        plan.search.other_steps if plan.search else None,
        plan.subnets,
        plan.waiting_s,
    )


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
    run: Run, plan: RunPlan, backend: BackendSettings | None, more_gpus: Sequence[int]
) -> Table:
    folder = run.folder
    _set_aside_unused_table(folder, plan.space, backend)
    try:
        # Not the run's copy, which must stay as it is if the search refuses this table.
        return build_table(
            plan.space,
            folder.own_table,
            backend,
            more_gpus=more_gpus,
            max_seconds=plan.sampling_s,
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


def _export(
    run: Run, table: Table, backend: BackendSettings | None, measure: bool, waiting_s: float | None
) -> list[Export]:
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
            max_seconds=waiting_s or seconds_for_measuring(for_verdict=True),
            images=images,
            measure=measure,
            force=run.force,
        )
        for file_format in (kind.FORMAT.command, *engines)
    ]
