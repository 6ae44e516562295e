"""A TensorRT engine for one card, with a record of what it is tied to."""

from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.storage.writing import StrPath
from densenas.export.record import Export, Origin, earlier_export, sha256
from densenas.export.source import ExportSource
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings


def export_engine(
    kind: type[Backend],
    batch_range: tuple[int, int] | None,
    exported: ExportSource,
    out: StrPath | None,
    force: bool,
) -> Export:
    table, path = exported.table, Path(out or exported.default_path(kind.ENGINE_SUFFIX or ""))
    settings = exported.settings or (table.settings if table else BackendSettings())
    settings = settings.replace(backend=kind.name, gpu=settings.gpu or 0)
    batch_size, precision = settings.batch_size, settings.precision
    if batch_range and not 1 <= batch_range[0] <= batch_size <= batch_range[1]:
        raise DensenasError(
            f"The batch range must start at 1 or more, and include the batch size, {batch_size}. "
            "Change --batch-range or --batch-size."
        )
    with kind(settings) as backend:
        assert backend.card is not None
        graph = exported.graph(
            kind.FORMAT, None if batch_range else batch_size, precision, backend.int8_form
        )
        origin = Origin(
            graph_sha256=sha256(graph),
            batch_range=batch_range,
            built_for=backend.conditions.replace(system={}, frame_size=None, fps=None),
            compute_capability=backend.card.capability,
            platform=f"{backend.machine.system} {backend.machine.architecture}",
        )
        old = earlier_export(path, origin, exported.operating_point, force)
        is_timed = old and exported.is_timed(old) and old.conditions.fps == settings.fps
        if old and is_timed and exported.is_scored(old):
            return exported.judged(old.replace(path=str(path)))
        log.info("Building the engine with %s.", backend.conditions)
        engine = path.read_bytes() if old else backend.runtime.build_engine(graph, batch_range)
        runner = backend.runtime.load_engine(engine)
        findings = exported.checked(runner.infer_batches, batch_size, precision, backend.name)
        measurement, frames = exported.timed(backend, runner)
        del runner  # Its memory must go while the card's context is still current.
    return exported.store(path, engine, origin, measurement, findings | frames)
