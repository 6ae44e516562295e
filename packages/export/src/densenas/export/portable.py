"""A graph in one self-contained file, which runs on any device."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from densenas.core.errors import log
from densenas.core.graphs.quantization import Int8Form, overflow_notice, weight_levels
from densenas.core.graphs.weights import Floats
from densenas.core.networks.model_images import ModelImages
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.writing import StrPath
from densenas.export.parity import check_parity
from densenas.export.record import Export, Origin, earlier_export, sha256
from densenas.export.source import ExportSource
from densenas.latency.backends import BACKENDS, open_backend, preferred_backend
from densenas.latency.backends.base import Backend
from densenas.latency.backends.formats import GraphFormat, Onnx
from densenas.latency.conditions import BackendName, BackendSettings, Conditions
from densenas.latency.measuring.measurement import measure_under, not_measured, predicted_if_priced
from densenas.latency.tables.table import Table
from densenas.latency.timing.machine import sums_overflow
from densenas.latency.timing.runtime import Runner


def export_onnx(
    source: StrPath | Architecture = "run",
    out: StrPath | None = None,
    table: Table | None = None,
    settings: BackendSettings | None = None,
    *,
    dynamic_batch: bool = False,
    max_seconds: float | None = None,
    input_size: InputSize = None,
    target_ms: float | None = None,
    images: ModelImages | None = None,
    measure: bool = True,
    force: bool = False,
) -> Export:
    """Write one ONNX file, check it against torch and time it.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        out: The file to write. By default, one beside the source.
        table: The table that predicts, and whose conditions are used. By default, a run's own.
        settings: Conditions to use instead of the table's.
        dynamic_batch: Let the file accept any batch size.
        max_seconds: The time to spend on sampling. By default it follows the amount of work.
        input_size: One side, or (height, width), in place of the network's own.
        target_ms: A budget to judge the measurement against. By default, that of the run.
        images: A `RunImages`, to calibrate INT8 on and to score the file on.
        measure: Time the file. Without that, its latency is the table's prediction.
        force: Replace an earlier result.

    Returns:
        The file's path, its parity and its latency.

    Raises:
        DensenasError: The logits differ from torch's, or `out` holds something else.
    """
    exported = ExportSource(source, table, input_size, target_ms, images)
    return export_graph(
        Onnx(),
        exported,
        out,
        settings,
        dynamic_batch=dynamic_batch,
        max_seconds=max_seconds,
        measure=measure,
        force=force,
    )


def export_graph(
    kind: GraphFormat,
    exported: ExportSource,
    out: StrPath | None = None,
    settings: BackendSettings | None = None,
    *,
    dynamic_batch: bool = False,
    max_seconds: float | None,
    measure: bool,
    force: bool,
) -> Export:
    table, path = exported.table, Path(out) if out else exported.default_path(kind.suffix)
    if settings and table and settings.int8_form is None:
        settings = settings.replace(int8_form=table.conditions.int8_form)
    wanted = settings or (table.conditions if table else BackendSettings())
    form = (
        wanted.int8_form
        if isinstance(wanted, Conditions)
        else preferred_backend(wanted).int8_form_for(wanted, sums_overflow())
    )
    graph = exported.graph(
        kind, None if dynamic_batch else wanted.batch_size, wanted.precision, form
    )
    if notice := overflow_notice(path.name, form):
        log.warning("%s", notice)
    origin = Origin(graph_sha256=sha256(graph))
    old = earlier_export(path, origin, force)
    if old and exported.is_complete(old) and (old.measured_ms or not measure) and settings is None:
        return exported.judged(old.replace(path=str(path)))
    # The CPU has no TF32, so such a file must meet the tolerance of FP32 there.
    precision = "fp32" if wanted.precision == "tf32" else wanted.precision
    runtime, infer = _on_cpu(kind, graph, wanted.batch_size, wanted.backend, form)
    error = check_parity(
        exported.architecture, exported.network, infer, wanted.batch_size, precision
    )
    score = exported.score(infer, wanted.batch_size, runtime)
    del infer

    def load(backend: Backend) -> Runner:
        return backend.load_exported(graph, exported.architecture.whole)

    predicted_ms = predicted_if_priced(exported.architecture, table)
    if measure:
        measurement = measure_under(table, settings, load, predicted_ms, max_seconds)
    elif isinstance(wanted, Conditions):
        measurement = not_measured(wanted, predicted_ms)
    else:
        with open_backend(wanted) as backend:
            measurement = not_measured(backend.conditions, predicted_ms)
    return exported.store(path, graph, origin, error, measurement, score)


def _on_cpu(
    kind: GraphFormat,
    graph: bytes,
    batch_size: int,
    wanted: BackendName | None,
    form: Int8Form | None,
) -> tuple[str, Callable[[Floats], Floats]]:
    """The runtime that checks the file, and its function from images to logits."""
    # The file may be for another CPU, whose sums do not overflow.
    exact = bool(form and weight_levels(form) == 127 and sums_overflow())
    able = [one for one in BACKENDS.values() if one.HAS_EXACT_SUMS or not exact]
    for one in sorted(able, key=lambda one: one.name != wanted):
        if kind.suffix in one.suffixes() and "CPU" in one.DEVICES and find_spec(one.LIBRARY):
            with one(BackendSettings(batch_size=batch_size), exact) as backend:
                return one.name, backend.load_graph(graph).infer
    return kind.reference(graph)
