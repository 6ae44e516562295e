"""What is stored about a comparison."""

from typing import ClassVar, Literal

from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.documents import Document
from densenas.core.storage.records import Record, added
from densenas.search.training.settings import TrainSettings

Kind = Literal["found", "random", "mobilenet-v2", "parent", "distilled-parent"]


class Contender(Record):
    """`top1` holds the test accuracy for each training seed. The table cannot price MobileNetV2:
    where that is not measured, its `predicted_ms` is a rough estimate from its size.
    """

    name: str
    kind: Kind
    architecture: Architecture
    macs: int
    params: int
    predicted_ms: float | None
    measured_ms: float | None
    # For a pretrained space: the model that training starts from, relative to the run.
    start: str | None = added(None)
    top1: tuple[float, ...] = ()
    balanced_top1: tuple[float, ...] = ()


class Comparison(Document):
    FORMAT: ClassVar[str] = "densenas-comparison"

    settings: TrainSettings
    batch_size: int | None = None
    contenders: tuple[Contender, ...]
