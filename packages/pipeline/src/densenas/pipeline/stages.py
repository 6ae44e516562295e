"""Table, search, training, export and report, in one folder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from densenas.core.errors import log
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Record
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.core.time_limits import CLOSING_S, DENSE_SEARCH_SHARE, TABLE_SHARE, end_of_share
from densenas.export import Export
from densenas.export.engine import export_engine
from densenas.export.examples.writing import examples_folder
from densenas.export.portable import export_graph
from densenas.export.source import ExportSource
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.hosts.link import LinkError
from densenas.latency.measuring.devices import at_hand
from densenas.latency.measuring.measurement import seconds_for_measuring
from densenas.latency.timing.gpu.streams import release_training_memory
from densenas.pipeline.report.page import write_report
from densenas.pipeline.report.summary import warn_of_doubts
from densenas.pipeline.rivals import add_rival, rival_for
from densenas.search import (
    Data,
    RunImages,
    SearchResult,
    SearchSettings,
    TrainResult,
    TrainSettings,
    load_data,
    search,
    train,
)
from densenas.search.engine.distributed import Distributed, choose_device
from densenas.search.methods import method_for
from densenas.search.training.distilling import teacher_for
from densenas.search.training.onnx_network import OnnxFile


class PipelineResult(Record):
    """`export` is the engine if the table's backend builds one and its card is here, or the graph.

    `warnings` are those at the top of the report.
    """

    search: SearchResult
    train: TrainResult
    export: Export
    files: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def check_given_models(
    teacher: StrPath | OnnxFile | None,
    rival: StrPath | OnnxFile | None,
    data: Data,
    channels: int | None = None,
) -> None:
    """They are only needed after the search, which is too late to hear of a mistake."""
    if teacher:
        teacher_for(teacher, True, data, channels, Distributed(choose_device("cpu")))
    if rival:
        rival_for(rival, data)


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


def run_pipeline(
    costs: Table | AnySpace,
    data: StrPath | Data,
    out: StrPath = "run",
    search_settings: SearchSettings | None = None,
    train_settings: TrainSettings | None = None,
    backend: BackendSettings | None = None,
    *,
    teacher: StrPath | OnnxFile | None = None,
    rival: StrPath | OnnxFile | None = None,
    parent: StrPath | None = None,
    more_gpus: Sequence[int] = (),
    max_seconds: float | None = None,
    margin_percent: float | None = None,
    measure: bool = True,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
    deadline_s: float | None = None,
) -> PipelineResult:
    """Measure, search, train, export and report. The same call continues an interrupted run.

    Args:
        costs: A table, or a space to measure first.
        data: The images, or what `load_data` takes.
        out: The run's folder.
        search_settings: The search's target and recipe.
        train_settings: The training's recipe.
        backend: What a space is measured with.
        teacher: A model for the winner to learn from, in place of its fine-tuned parent.
        rival: A model, a checkpoint or an ONNX file for the report to show as the one to beat.
            By default, that `teacher`.
        parent: Weights of the same shapes as the table's parent, to search inside instead.
        more_gpus: Further cards, identical to the first, that share the work.
        max_seconds: The time to spend on sampling. By default it follows the amount of work.
        margin_percent: How far under the target to stay. By default 0 when measuring, and
            otherwise the table's stated error.
        measure: Time networks if the table's device is at hand.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.
        deadline_s: A reading of `time.monotonic` to finish by. A stored schedule keeps its length.

    Returns:
        Each stage's result, and the files written.

    Raises:
        DensenasError: A stage refuses its input.
    """
    run, data, ranks = RunFolder(out), load_data(data), Distributed.join(device, workers)

    check_given_models(
        teacher, rival, data, (costs.space if isinstance(costs, Table) else costs).channels
    )
    stages_end_s = deadline_s and deadline_s - CLOSING_S

    def measured(space: AnySpace) -> Table:
        _set_aside_unused_table(run, space, backend)
        try:
            # Not the run's copy, which must stay as it is if the search refuses this table.
            return build_table(
                space,
                run.own_table,
                backend,
                more_gpus=more_gpus,
                max_seconds=max_seconds,
                deadline_s=end_of_share(TABLE_SHARE, stages_end_s),
                force=force,
            )
        except LinkError as error:
            if force or not (run.holds_search and run.table.exists()):
                raise
            log.warning("%s Until the device is needed, the run goes on with its table.", error)
            return Table.load(run.table)

    table = costs if isinstance(costs, Table) else ranks.decide(lambda: measured(costs))
    found = search(
        table,
        data,
        search_settings,
        out,
        measure=measure,
        margin_percent=margin_percent,
        device=device,
        workers=workers,
        force=force,
        deadline_s=end_of_share(method_for(table.space).TIME_SHARE, stages_end_s),
        may_skip=True,
        parent=parent,
    )
    if found.supernet_top1 is None and train_settings and train_settings.max_minutes:
        whole_minutes = train_settings.max_minutes / (1 - DENSE_SEARCH_SHARE)
        train_settings = train_settings.replace(max_minutes=whole_minutes)
    trained = train(
        out,
        data,
        train_settings,
        teacher=teacher,
        device=device,
        workers=workers,
        force=force,
        deadline_s=stages_end_s,
    )

    def finish() -> PipelineResult:
        images, kind = RunImages(out, data, device, workers), BACKENDS[table.conditions.backend]
        form = backend and backend.int8_form
        asked = table.settings.replace(int8_form=form) if form else None
        exporters: list[Callable[..., Export]] = [
            partial(export_graph, kind.FORMAT, settings=None if asked == table.settings else asked)
        ]
        if kind.ENGINE_SUFFIX and at_hand(table):
            exporters.append(partial(export_engine, kind))
        exports = [
            export(
                ExportSource(out, None, None, None, images),
                max_seconds=seconds_for_measuring(deadline_s, for_verdict=True),
                measure=measure,
                force=force,
            )
            for export in exporters
        ]
        if other := rival or teacher:
            add_rival(out, other, data, measure=measure, device=device, workers=workers)
        written: list[Path | str] = [run.table, run.architecture, run.model]
        written += [*(export.path for export in exports), examples_folder(Path(exports[0].path))]
        written.append(write_report(out))
        files = tuple(map(str, written))
        return PipelineResult(
            search=found,
            train=trained,
            export=exports[-1],
            files=files,
            warnings=warn_of_doubts(out),
        )

    release_training_memory()  # On every rank, as engines may be built on any of their cards.
    return ranks.decide(finish)
