"""A TensorRT engine for one card, with a record of what it is tied to."""

from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model_images import ModelImages
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.writing import StrPath
from densenas.export.interface import InputType
from densenas.export.record import Export, Origin, earlier_export, sha256
from densenas.export.source import ExportSource, Findings
from densenas.latency.backends.base import Backend
from densenas.latency.backends.tensorrt import TensorRTBackend
from densenas.latency.conditions import BackendSettings
from densenas.latency.measuring.measurement import not_measured
from densenas.latency.tables.table import Table


def export_trt(
    source: StrPath | Architecture = "run",
    out: StrPath | None = None,
    table: Table | None = None,
    settings: BackendSettings | None = None,
    *,
    batch_range: tuple[int, int] | None = None,
    max_seconds: float | None = None,
    input_size: InputSize = None,
    target_ms: float | None = None,
    images: ModelImages | None = None,
    input_type: InputType | None = None,
    bgr: bool = False,
    measure: bool = True,
    force: bool = False,
) -> Export:
    """Build a TensorRT engine, check it against torch and time it.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        out: The file to write. By default, one beside the source.
        table: The table that predicts, and whose conditions are used. By default, a run's own.
        settings: Conditions to use instead of the table's.
        batch_range: The least and the largest batch to accept. The engine is tuned for one size.
        max_seconds: The longest wait for a quiet spell. By default 30, or 120 with a budget.
        input_size: One side, or (height, width), in place of the network's own.
        target_ms: A budget to judge the measurement against. By default, that of the run.
        images: A `RunImages`, to calibrate INT8 on and to score the file on.
        input_type: `uint8` takes a resized image as cameras hold it, and gives probabilities. By
            default `float`, unless the budget covers the frame.
        bgr: Take uint8 in OpenCV's order of colours.
        measure: Time the engine. Without that, its latency is the table's prediction.
        force: Replace an earlier result.

    Returns:
        The engine's path, what it is tied to, its parity and its latency.

    Raises:
        DensenasError: TensorRT does not run here, the logits differ from torch's, or `out` holds
            something else.
    """
    exported = ExportSource(source, table, input_size, target_ms, images, settings, input_type, bgr)
    return export_engine(
        TensorRTBackend,
        exported,
        out,
        settings,
        batch_range=batch_range,
        max_seconds=max_seconds,
        measure=measure,
        force=force,
    )


def export_engine(
    kind: type[Backend],
    exported: ExportSource,
    out: StrPath | None = None,
    settings: BackendSettings | None = None,
    *,
    batch_range: tuple[int, int] | None = None,
    max_seconds: float | None,
    measure: bool,
    force: bool,
) -> Export:
    table, path = exported.table, Path(out or exported.default_path(kind.ENGINE_SUFFIX or ""))
    settings = settings or (table.settings if table else BackendSettings())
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
            built_for=backend.conditions.replace(system={}, frame_size=None),
            compute_capability=backend.card.capability,
            platform=f"{backend.machine.system} {backend.machine.architecture}",
        )
        old = earlier_export(path, origin, force)
        if old and exported.is_complete(old) and (old.measured_ms or not measure):
            return exported.judged(old.replace(path=str(path)))
        log.info("Building the engine with %s.", backend.conditions)
        engine = path.read_bytes() if old else backend.runtime.build_engine(graph, batch_range)
        runner = backend.runtime.load_engine(engine)
        findings = exported.checked(runner.infer_batches, batch_size, precision, backend.name)
        measurement, frames = not_measured(backend.conditions, exported.predicted_ms), Findings()
        if measure:
            measurement, frames = exported.timed(backend, runner, max_seconds)
        del runner  # Its memory must go while the card's context is still current.
    return exported.store(path, engine, origin, measurement, findings | frames)
