"""What a model's file says beside its weights."""

from typing import ClassVar, Literal

from pydantic import Field

from densenas.core.ops.primitives import Shape
from densenas.core.spaces.architecture import Architecture, Size
from densenas.core.storage.records import Document, Record, added

Interpolation = Literal[
    "bilinear", "bicubic", "opencv-linear-area", "opencv-linear", "opencv-cubic"
]
# Left, top, right and bottom, as fractions of the frame.
Box = tuple[float, float, float, float]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESIZE_RECIPE = (
    "If the frame is higher or wider than (height, width): cv2.resize(cv2.resize(frame, "
    "(2 * width, 2 * height), interpolation=cv2.INTER_LINEAR), (width, height), "
    "interpolation=cv2.INTER_AREA). "
    "Otherwise: cv2.resize(frame, (width, height), interpolation=cv2.INTER_LINEAR)."
)


class Preprocessing(Record):
    """Resize, scale to 0–1, subtract `mean` and divide by `std`.

    Without `crop_fraction` the whole frame is resized to `input_size`. With it, the
    largest centred region of that aspect ratio is shrunk by the fraction, then resized.
    `pixel_range` holds the values that become black and white in images of more than 8 bits.

    `bilinear` and `bicubic` are Pillow's filters, and `opencv-linear-area` is `RESIZE_RECIPE`. The
    other two are OpenCV's plain filters, which show what using them by mistake would cost.
    `grey_frames` says that the training images were grey, although the network takes colour.
    """

    input_size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float | None = Field(default=None, gt=0, le=1)
    interpolation: Interpolation = added("bilinear")
    pixel_range: tuple[float, float] | None = added(None)
    grey_frames: bool = added(False)

    @property
    def in_opencv(self) -> bool:
        return self.interpolation.startswith("opencv")

    @property
    def frame_channels(self) -> int:
        return 1 if self.grey_frames else len(self.mean)

    def box_in(self, height: int, width: int) -> Box:
        """The part of such a frame that the network sees."""
        if self.crop_fraction is None:
            return (0, 0, 1, 1)
        rows, columns = self.input_size
        scale = self.crop_fraction * min(width / columns, height / rows)
        x, y = scale * columns / width / 2, scale * rows / height / 2
        return (0.5 - x, 0.5 - y, 0.5 + x, 0.5 + y)


# A resized frame is flat if none of its channels spans more grey levels than this.
FLAT_LEVELS = 8


class Parent(Record):
    """The pretrained network that weights descend from. A folder has no `revision`."""

    name: str
    revision: str | None
    licence: str | None


class TrainingSet(Record):
    """Enough of the training images to know their parts again. Both strings are in Base64.

    `groups` holds a short digest of each group that the user named, by `group_column` or
    `group_pattern`. `likenesses` holds the coarse texture of each image, by which a resaved copy
    or a near duplicate is known.
    """

    groups: str = ""
    likenesses: str = ""
    group_column: str | None = None
    group_pattern: str | None = None


class OperatingPoint(Record):
    """A part passes if its image is known, and its defect score is below `reject_from`.

    That score is 1 less the probability of the class `good`. For a detector, it is the best score
    of a box of any other class. With `max_missed_percent`, the threshold was chosen on `defects`
    independent ones, and it takes `needed_defects` to promise that figure. If it `counts_boxes`,
    each box is a defect, and otherwise each image. It is `out_of_reach` if too many of those are
    not found at any threshold.
    """

    good: str | None
    reject_from: float = Field(ge=0, le=1)
    max_missed_percent: float | None = None
    defects: int = 0
    needed_defects: int = 0
    counts_boxes: bool = added(False)
    out_of_reach: bool = added(False)

    @property
    def is_promised(self) -> bool:
        return self.defects >= self.needed_defects > 0 and not self.out_of_reach


class ModelHeader(Document):
    FORMAT: ClassVar[str] = "densenas-model"

    architecture: Architecture
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    trained_on: str | None = added(None)  # `Model.trained_on`, in Base64.
    parent: Parent | None = added(None)
    temperature: float = added(1.0, gt=0)
    foreign_sources: tuple[str, ...] = added(())
    training_set: TrainingSet | None = added(None)
    threshold: float | None = added(None, ge=0, le=1)
    has_novelty: bool = added(False)
    operating_point: OperatingPoint | None = added(None)


def plain_preprocessing(shape: Shape) -> Preprocessing:
    """For a network that has no weights, and so no images to go by."""
    return Preprocessing(
        input_size=(shape.height, shape.width),
        mean=(0.5,) * shape.channels,
        std=(0.25,) * shape.channels,
        interpolation="opencv-linear-area",
    )
