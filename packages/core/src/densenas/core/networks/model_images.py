"""What an export needs from the images that a model was trained on."""

from collections.abc import Callable
from typing import Protocol

from densenas.core.graphs.quantization import Int8Form
from densenas.core.graphs.weights import Floats
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.model import Model
from densenas.core.storage.records import Record


class ScoredOn(Record):
    """The images that a file's accuracy is of. `own` says that they are its run's test images."""

    fingerprint: str
    images: int
    own: bool


class ModelImages(Protocol):
    @property
    def data(self) -> object:
        """The images that were named, or None for those of the run."""

    def scored_on(self, model: Model) -> ScoredOn | None:
        """What `top1` would be measured on. None if the images are not at hand."""

    def usual_frame(self, model: Model) -> tuple[tuple[int, int], bytes] | None:
        """The images' usual height and width, and one of them as a JPEG of that size."""

    def quantized(self, model: Model, form: Int8Form) -> Int8Network:
        """Calibrated on training images."""

    def top1(
        self, model: Model, infer: Callable[[Floats], Floats], batch_size: int
    ) -> float | None:
        """The test accuracy of a file of that model. None if the images are not at hand."""
