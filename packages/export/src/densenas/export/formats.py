"""One export, with the format as an argument."""

from densenas.core.errors import DensenasError
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.writing import StrPath
from densenas.export.engine import export_engine
from densenas.export.interface import InputType
from densenas.export.portable import export_graph
from densenas.export.record import Export
from densenas.export.source import ExportSource
from densenas.latency.backends import BACKENDS
from densenas.latency.conditions import BackendSettings
from densenas.latency.tables.table import Table
from densenas.train.run_images import RunImages

_GRAPHS = {kind.FORMAT.command: kind.FORMAT for kind in BACKENDS.values()}
_ENGINES = {kind.ENGINE_COMMAND: kind for kind in BACKENDS.values() if kind.ENGINE_COMMAND}


def export(
    file_format: str,
    source: StrPath | Architecture = "run",
    out: StrPath | None = None,
    table: Table | None = None,
    settings: BackendSettings | None = None,
    *,
    dynamic_batch: bool = False,
    batch_range: tuple[int, int] | None = None,
    max_seconds: float | None = None,
    input_size: InputSize = None,
    target_ms: float | None = None,
    images: RunImages | None = None,
    input_type: InputType | None = None,
    bgr: bool = False,
    measure: bool = True,
    force: bool = False,
) -> Export:
    """Write one file, check it against torch and time it.

    `source`, `table`, `settings`, `max_seconds`, `input_size` and `target_ms` are as for
    `densenas.latency.measure`, but the source is no exported file. Raises `DensenasError` if the
    runtime does not run here, if the logits differ from torch's, or if `out` holds something else
    and `force` is not set.

    Args:
        file_format: `onnx`, `litert`, or `trt` for a TensorRT engine.
        out: The file to write. By default, one beside the source.
        dynamic_batch: Let an ONNX or LiteRT file accept any batch size.
        batch_range: The least and the largest batch that an engine accepts. It is tuned for one.
        images: What to calibrate INT8 on and to score the file on.
        input_type: `uint8` takes a resized image as cameras hold it, and gives probabilities. By
            default `float`, unless the budget covers the frame.
        bgr: Take uint8 in OpenCV's order of colours.
        measure: Time the file. Without that, its latency is the table's prediction.
    """
    is_engine = file_format in _ENGINES
    if not (is_engine or file_format in _GRAPHS):
        raise DensenasError(f"Export one of these formats: {', '.join([*_GRAPHS, *_ENGINES])}.")
    if dynamic_batch if is_engine else batch_range:
        raise DensenasError("An engine takes `batch_range`, and any other file `dynamic_batch`.")
    exported = ExportSource(
        source,
        table,
        input_size,
        target_ms,
        images,
        settings,
        input_type,
        bgr,
        measure,
        max_seconds,
    )
    if is_engine:
        return export_engine(_ENGINES[file_format], batch_range, exported, out, force)
    return export_graph(_GRAPHS[file_format], dynamic_batch, exported, out, force)
