"""Table, search, training, export and report, in one folder."""

from collections.abc import Sequence
from pathlib import Path

from densenas.cli.report.page import write_report
from densenas.core.files import Record, StrPath
from densenas.core.run import RunFolder
from densenas.core.space import Space
from densenas.export import Export, export_onnx, export_trt
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.measurement import at_hand
from densenas.search import (
    Data,
    SearchResult,
    SearchSettings,
    TrainResult,
    TrainSettings,
    load_data,
    search,
    train,
)
from densenas.search.engine.distributed import Distributed


class PipelineResult(Record):
    """`export` is the engine if the table is TensorRT's and its card is here, or the ONNX file."""

    search: SearchResult
    train: TrainResult
    export: Export
    files: tuple[str, ...]


def run_pipeline(
    costs: Table | Space,
    data: StrPath | Data,
    out: StrPath = "run",
    search_settings: SearchSettings | None = None,
    train_settings: TrainSettings | None = None,
    backend: BackendSettings | None = None,
    *,
    more_gpus: Sequence[int] = (),
    max_seconds: float | None = None,
    margin_percent: float | None = None,
    measure: bool = True,
    device: str | None = None,
    force: bool = False,
) -> PipelineResult:
    """A space is first measured with `backend`. The same call continues an interrupted run."""
    run, data, ranks = RunFolder(out), load_data(data), Distributed.join(device)

    def measured(space: Space) -> Table:
        # Not the run's copy, which must stay as it is if the search refuses this table.
        return build_table(
            space, run.own_table, backend, more_gpus=more_gpus, max_seconds=max_seconds, force=force
        )

    table = costs if isinstance(costs, Table) else ranks.decide(lambda: measured(costs))
    found = search(
        table,
        data,
        search_settings,
        out,
        measure=measure,
        margin_percent=margin_percent,
        device=device,
        force=force,
    )
    trained = train(out, data, train_settings, device=device, force=force)

    def finish() -> PipelineResult:
        exports = [export_onnx(out, force=force)]
        if table.conditions.backend == "tensorrt" and at_hand(table):
            exports.append(export_trt(out, force=force))
        written: list[Path | str] = [run.table, run.architecture, run.model]
        written += [*(export.path for export in exports), write_report(out)]
        files = tuple(map(str, written))
        return PipelineResult(search=found, train=trained, export=exports[-1], files=files)

    return ranks.decide(finish)
