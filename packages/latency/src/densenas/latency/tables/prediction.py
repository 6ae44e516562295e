"""A network's latency according to a table."""

from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Record
from densenas.latency.tables.table import Table


class LayerCost(Record):
    layer: str
    ms: float
    share: float


class Prediction(Record):
    """`interval_ms` comes from the table's stated error; an imported table has none."""

    predicted_ms: float
    interval_ms: tuple[float, float] | None
    batch_size: int
    layers: tuple[LayerCost, ...]


def predict(architecture: Architecture, table: Table) -> Prediction:
    """A network's latency according to a table, with its interval and each layer's share.

    Raises `DensenasError` if the table is for another input, or lacks one of the ops.
    """
    table.check_fits(architecture)
    costs = [(part.key, table.cost_ms(part)) for part in architecture.segments]
    if cache_ms := table.cache_ms(architecture):
        costs.append(("weights beyond the cache", cache_ms))
    if frame_ms := table.frame_cost_ms(architecture.input_shape):
        costs.append(("resizing and normalising the frame", frame_ms))
    total_ms = sum(ms for _, ms in costs)
    bound = table.error.bound_percent / 100 if table.error else None
    return Prediction(
        predicted_ms=total_ms,
        interval_ms=None if bound is None else (total_ms * (1 - bound), total_ms * (1 + bound)),
        batch_size=table.conditions.batch_size,
        layers=tuple(LayerCost(layer=key, ms=ms, share=ms / total_ms) for key, ms in costs),
    )
