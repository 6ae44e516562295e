"""Batches on the device. Each depends on the seed and its step alone, so resuming is exact."""

import math
import time
from collections.abc import Iterable, Iterator
from itertools import count, islice
from statistics import fmean
from typing import Generic, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.ops.primitives import Shape
from densenas.core.sources.model_header import Interpolation, Preprocessing, plain_preprocessing
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.box_decoder import BoxDecoder
from densenas.data.batches.decoder import Decoder, Order, Shard
from densenas.data.files.depth import PixelRange
from densenas.data.files.image_files import OffScaleError, resized
from densenas.data.files.stores import ArrayStore, Indices
from densenas.data.sets.boxes import BoxedImages
from densenas.data.sets.images import Images, usual_size

Batch = tuple[Tensor, Tensor]
_DECODERS: dict[type[Images], type[Decoder]] = {BoxedImages: BoxDecoder}
_BATCH_PIXELS, _LEAST_BATCH = 2**17, 16
_SMALL_PIXELS = 64 * 64
_MAX_CACHED_BYTES = 256 * 2**20
# So many images that are off the model's scale may be strays. More are another camera's.
_STRAY_IMAGES, _STRAY_SHARE = 2, 0.1
_ALIKE_DEVIATIONS = 1.1


def _refuse_many_strays(strays: list[str], images: int) -> None:
    if len(strays) > min(max(_STRAY_IMAGES, _STRAY_SHARE * images), images - 1):
        raise DensenasError(f"Too many images are on another scale than the model's. {strays[0]}")


def evaluation_batch_size(input_size: tuple[int, int]) -> int:
    return max(_LEAST_BATCH, _BATCH_PIXELS // (input_size[0] * input_size[1]))


def preprocessing_for(
    images: Images,
    shape: Shape,
    crop_fraction: float | None = None,
    pixel_range: PixelRange | None = None,
    donor: Model | None = None,
    interpolation: Interpolation | None = None,
    even_channels: bool = False,
) -> Preprocessing:
    """With the channel statistics of the `donor`, or else of a few hundred of the images.

    A donor that was trained here keeps its resize too, so that its user's code goes on working.
    A stage that has begun gives its own `interpolation`. `even_channels` is for a network that is
    about to be trained, and gives all channels one normalisation, as MediaPipe needs.
    """
    if shape.channels not in (1, 3):
        raise DensenasError(f"Images have 1 or 3 channels, not {shape.channels}. Set --channels.")
    found, modes, pixels = plain_preprocessing(shape).replace(pixel_range=pixel_range), set(), []
    is_tuned = bool(donor and (donor.trained_on or not donor.parent))
    if donor and is_tuned:
        interpolation = interpolation or donor.preprocessing.interpolation
    found = found.replace(interpolation=interpolation or found.interpolation)
    strays = []
    for image in images.probe(256, max(found.input_size), pixel_range):
        try:
            pixels.append(resized(image, found))
            modes.add(image.mode)
        except OffScaleError as error:
            strays.append(str(error))
    _refuse_many_strays(strays, len(strays) + len(pixels))
    levels = np.reshape(pixels, (-1, shape.channels))
    values = levels[:: 1 + levels.size // 2**22] / 255
    found = found.replace(
        mean=values.mean(0).round(4).tolist(),
        std=np.maximum(values.std(0), 0.01).round(4).tolist(),
        crop_fraction=crop_fraction or None,
        grey_frames=modes == {"L"} and shape.channels == 3,
    )
    if donor:
        found = found.replace(mean=donor.preprocessing.mean, std=donor.preprocessing.std)
    # The first norm takes up a shift of the means, but given weights rely on the deviations.
    is_bound = donor and (is_tuned or max(found.std) > _ALIKE_DEVIATIONS * min(found.std))
    if is_bound or not even_channels:
        return found
    mean, std = ([round(fmean(each), 6)] * shape.channels for each in (found.mean, found.std))
    return found.replace(mean=mean, std=std)


def network_input(image: Image.Image, how: Preprocessing) -> Tensor:
    """A batch of one, as evaluation gives it."""
    pixels = torch.tensor(resized(image, how)) / 255
    return ((pixels - torch.tensor(how.mean)) / torch.tensor(how.std)).permute(2, 0, 1)[None]


ShardT = TypeVar("ShardT", bound=Shard)


class Loader(Generic[ShardT]):
    """Small images wait on the device, decoded; photos are cached, and cropped when due."""

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        ranks: ShardT,
        augment: Augmentation | None = None,
        balance: bool = False,
    ) -> None:
        self.images, self.ranks, self.balance = images, ranks, balance
        self.input_size = preprocessing.input_size
        self.augment = augment or Augmentation()
        self.unreadable: set[str] = set()
        self._off_scale: list[str] = []
        self.waited_s = 0.0
        self._passes = 0
        # Only a training has an `augment`. Varying the filter costs a resize in every epoch. A
        # crop needs that anyway, and otherwise it only pays where frames are shrunk a lot.
        self.varies_filters = (
            augment is not None
            and preprocessing.in_opencv
            and images.store.encoded
            and (
                augment.kind == "photo"
                or math.prod(usual_size(images)) > 2 * math.prod(preprocessing.input_size)
            )
        )
        self._decoder = _DECODERS.get(type(images), Decoder)(
            images, preprocessing, self.augment, self.varies_filters
        )
        # For a whole row of pixels, since a CPU is slow to broadcast over three values.
        width = preprocessing.input_size[1]
        self._mean = (255 * torch.tensor(preprocessing.mean).repeat(width, 1)).to(ranks.device)
        self._std = (255 * torch.tensor(preprocessing.std).repeat(width, 1)).to(ranks.device)
        self._cache = self._decode_all(preprocessing)

    def _decode_all(self, preprocessing: Preprocessing) -> Batch | None:
        images, (height, width) = self.images, preprocessing.input_size
        shape = (height, width, len(preprocessing.mean))
        if height * width > _SMALL_PIXELS or len(images) * np.prod(shape) > _MAX_CACHED_BYTES:
            return None
        if self.augment.kind == "photo" or self.varies_filters:  # These need more pixels.
            return None
        if not self._decoder.MAY_WAIT_ON_DEVICE:
            return None
        store = images.store
        uncropped = preprocessing.crop_fraction is None or self.augment.least_area
        as_stored = uncropped and not preprocessing.grey_frames
        if isinstance(store, ArrayStore) and store.pixels.shape[1:] == shape and as_stored:
            pixels = torch.from_numpy(store.pixels[images.indices])
            return pixels.to(self.ranks.device), torch.tensor(images.labels).to(self.ranks.device)
        chunks = np.array_split(np.arange(len(images)), 1 + len(images) // 256)
        parts = list(self._decoded([*map(Order, chunks)]))
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    def _decoded(self, orders: Iterable[Order]) -> Iterator[Batch]:
        device = self.ranks.device
        for pixels, labels, problems in self._decoder.batches(orders, self.ranks):
            new = {str(p): p for p in problems if str(p) not in self.unreadable}
            self._off_scale += [text for text, p in new.items() if isinstance(p, OffScaleError)]
            _refuse_many_strays(self._off_scale, len(self.images))
            for problem in sorted(new):
                self.unreadable.add(problem)
                log.warning("%s It is left out (%d so far).", problem, len(self.unreadable))
            yield pixels.to(device, non_blocking=True), labels.to(device, non_blocking=True)

    def _fetched(self, orders: Iterable[Order]) -> Iterator[Batch]:
        """Normalised float NCHW images, channels-last."""
        if self._cache:
            pixels, labels = self._cache
            picks = (
                torch.from_numpy(o.positions).to(pixels.device, non_blocking=True) for o in orders
            )
            raw: Iterator[Batch] = ((pixels[pick], labels[pick]) for pick in picks)
        else:
            raw = self._decoded(orders)
        asked_s = time.perf_counter()
        for batch, targets in raw:
            self.waited_s += time.perf_counter() - asked_s
            mean, std = self._mean[: batch.shape[2]], self._std[: batch.shape[2]]
            yield batch.float().sub_(mean).div_(std).permute(0, 3, 1, 2), targets
            asked_s = time.perf_counter()

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(1, len(self.images) // batch_size)

    def _orders(self, batch_size: int, seed: int, start: int, crops: bool) -> Iterator[Order]:
        steps, labels = self.steps_per_epoch(batch_size), self.images.labels
        shares = 1 / np.bincount(labels)[labels]
        for epoch in count(start // steps):
            rng = np.random.default_rng([seed, 1, epoch])
            if self.balance:
                order = rng.choice(len(labels), steps * batch_size, p=shares / shares.sum())
            else:
                # A set smaller than one batch is repeated to fill it.
                order = np.resize(rng.permutation(len(labels)), steps * batch_size)
            for step in range(max(start, epoch * steps), (epoch + 1) * steps):
                batch = order[step % steps * batch_size :][:batch_size]
                mine = batch[self.ranks.rank :: self.ranks.size]
                yield Order(mine, (seed, 2, step, self.ranks.rank), crops)

    def _keep_decoded(self) -> None:
        if self._cache is None and self._decoder.cache is None and self.images.store.encoded:
            self._decoder.cache_if_it_fits(self.ranks)

    def shuffled(
        self, batch_size: int, seed: int, start: int = 0, crops: bool = True
    ) -> Iterator[Batch]:
        """This rank's part of every batch from step `start` on, augmented, without end.

        Without `crops`, a classifier sees whole frames, and a detector larger crops.
        """
        self._keep_decoded()
        batches = self._fetched(self._orders(batch_size, seed, start, crops))
        for step, (images, labels) in enumerate(batches, start):
            rng = np.random.default_rng([seed, 3, step, self.ranks.rank])
            cropped = self._cache is None or not crops
            yield self._laid_out(self._decoder.augmented(images, rng, cropped)), labels

    def for_training(
        self, batch_size: int, seed: int, steps: int, start: int = 0
    ) -> Iterator[Batch]:
        """The batches from `start` on of a schedule with so many `steps`."""
        closing = steps - int(self._decoder.CLOSING_SHARE * steps)
        yield from islice(self.shuffled(batch_size, seed, start), max(closing - start, 0))
        yield from islice(
            self.shuffled(batch_size, seed, begin := max(start, closing), crops=False),
            steps - begin,
        )

    def work_before(self, step: int, steps: int) -> float:
        """In such a schedule. The closing steps may have more pixels, and count for as much."""
        closing = max(0, step - steps + int(self._decoder.CLOSING_SHARE * steps))
        usual, larger = (math.prod(self._decoder.size(True, crops)) for crops in (True, False))
        return step + closing * (larger / usual - 1)

    def for_norms(self, batch_size: int, seed: int) -> Iterator[Tensor]:
        """The images that a trained network's norms take their statistics from."""
        crops = not self.augment.whole_frame
        return (images for images, _ in self.shuffled(batch_size, seed, crops=crops))

    @property
    def positions(self) -> Indices:
        """Those of this rank's images, in the order that `once` gives them."""
        order = np.random.default_rng(0).permutation(len(self.images))
        return order[self.ranks.rank :: self.ranks.size]

    def once(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Each image once, on one rank, in even batches of mixed classes, as norms may need."""
        batch_size = batch_size or evaluation_batch_size(self.input_size)
        mine, self._passes = self.positions, self._passes + 1
        if self._passes == 2:
            self._keep_decoded()
        parts = np.array_split(mine, -(-len(mine) // batch_size)) if len(mine) else []
        orders = [*map(Order, parts)]
        return ((self._laid_out(images), labels) for images, labels in self._fetched(orders))

    def _laid_out(self, images: Tensor) -> Tensor:
        # `contiguous` would leave a single channel's strides as they are, and the layout ambiguous.
        return torch.empty_like(images, memory_format=self.ranks.memory_format).copy_(images)
