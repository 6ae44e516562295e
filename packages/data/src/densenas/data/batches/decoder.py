"""Batches of pixels, decoded and cropped ahead of their use: by threads, or by worker processes."""

import copy
import math
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_all_start_methods, get_start_method
from typing import IO, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from densenas.core.resize import opencv, resize
from densenas.core.sources.model_header import Preprocessing
from densenas.core.storage.files import cache_folder
from densenas.data.batches.augmentation import LEAST_AREA, Augmentation, augment_batch, random_crop
from densenas.data.files.image_files import UnreadableImageError, as_frame, resized
from densenas.data.files.stores import Indices, Pixels
from densenas.data.sets.images import Images

M = TypeVar("M", bound=torch.nn.Module)


@dataclass(frozen=True)
class Shard:
    """`local_size` is how many of the `size` ranks run on this machine.

    `workers` decode this rank's images; by default their number follows the cores.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    workers: int | None = None
    memory_format: torch.memory_format = torch.channels_last

    def place(self, module: M) -> M:
        """Moves it to this rank's device."""
        module.to(self.device, memory_format=self.memory_format)  # type: ignore[call-overload]
        return module

    def copy_of(self, module: M) -> M:
        """On this rank's device, and in evaluation mode."""
        return self.place(copy.deepcopy(module).eval())


MEMORY_BYTES = 2**30
DISK_BYTES = 32 * 2**30


def disk_room_bytes() -> int:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return min(DISK_BYTES, shutil.disk_usage(cache_folder()).free // 2)
    except OSError:
        return 0


class ImageCache:
    """Threads may share it. What does not fit is not kept. Each of `sharers` gets its part."""

    def __init__(self, sharers: int) -> None:
        self._memory_left, self._disk_left = MEMORY_BYTES // sharers, disk_room_bytes() // sharers
        self.capacity_bytes = self._memory_left + self._disk_left
        self._in_memory: dict[int, Pixels] = {}
        self._on_disk: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def get(self, index: int) -> Pixels | None:
        with self._lock:
            if self._file is None or index not in self._on_disk:
                return self._in_memory.get(index)
            offset, shape = self._on_disk[index]
            self._file.seek(offset)
            return np.frombuffer(self._file.read(math.prod(shape)), np.uint8).reshape(shape)

    def put(self, index: int, pixels: Pixels) -> None:
        with self._lock:
            if pixels.nbytes <= self._memory_left:
                self._memory_left -= pixels.nbytes
                self._in_memory[index] = pixels
            elif pixels.nbytes <= self._disk_left:
                self._disk_left -= pixels.nbytes
                with suppress(OSError):  # A full disk only costs time.
                    self._spill(index, pixels)

    def _spill(self, index: int, pixels: Pixels) -> None:
        if self._file is None:
            # It has no name, so even a process that is killed leaves nothing behind.
            self._file = tempfile.TemporaryFile(buffering=0, dir=cache_folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        if self._file.write(pixels.tobytes()) == pixels.nbytes:
            self._on_disk[index] = offset, pixels.shape


UNREADABLE = -100  # The label that the loss ignores.
BATCH_TIMEOUT_S = 300.0
# Pixels, labels, and what could not be read.
Decoded = tuple[Tensor, Tensor, list[UnreadableImageError]]
_MAX_WORKERS = 8
# For one pass over so few, starting processes costs more than it gains.
_FEW_IMAGES = 10_000
_WORKER_DEATH_S = 5.0
# Half of the training images are resized as a user might by mistake, so that the model forgives it.
_FILTERS = (*["opencv-linear-area"] * 3, "opencv-linear", "opencv-cubic", "opencv-nearest")


class Order(NamedTuple):
    """Positions in the set. With a `seed` their filters may vary, and with `crops` their boxes."""

    positions: Indices
    seed: tuple[int, ...] | None = None
    crops: bool = False


class Decoder(Dataset[Decoded]):
    """A batch is the same with the `cache` and without it."""

    # Whether whole batches can be augmented, so that small images need decoding only once.
    MAY_WAIT_ON_DEVICE: ClassVar[bool] = True
    # A training ends with this share of its steps on more of each frame.
    CLOSING_SHARE: ClassVar[float] = 0

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        augment: Augmentation,
        varies_filters: bool,
    ) -> None:
        self.images, self.preprocessing, self._augment = images, preprocessing, augment
        self._least_area, self._varies_filters = augment.least_area, varies_filters
        self._keeps_frames = bool(self._least_area or varies_filters)
        self.cache: ImageCache | None = None

    def _prepared(self, index: int) -> Pixels:
        """All the work that is the same in every epoch."""
        settings, store = self.preprocessing, self.images.store
        if settings.in_opencv and not self._keeps_frames:  # The recipe begins at the whole frame.
            return resized(store.frame(index, settings.pixel_range), settings)
        # The recipe halves its last image, and other filters need that detail too.
        height, width = (side * (1 + settings.in_opencv) for side in settings.input_size)
        # Twice the size that is needed, since a reduced decode is a rougher filter than ours.
        frame = as_frame(store.open(index, 2 * max(height, width), settings.pixel_range), settings)
        if not self._keeps_frames:
            return resized(frame, settings)
        # The smallest crop still has all the pixels that the network takes.
        least_area, (rows, columns) = self._least_area or 1, frame.shape[:2]
        scale = max(height / rows, width / columns) / math.sqrt(least_area)
        if scale >= (0.7 if settings.in_opencv else 1) or least_area <= LEAST_AREA["paper"]:
            return frame
        size = round(scale * rows), round(scale * columns)
        return resize(frame, size, "opencv-linear" if settings.in_opencv else "bicubic")

    def cache_if_it_fits(self, ranks: Shard) -> None:
        """Judged by a few images. A set as large as ImageNet is decoded as it is due."""
        sizes, cache = [], ImageCache(ranks.local_size)
        for index in self.images.indices[:: 1 + len(self.images) // 8]:
            with suppress(UnreadableImageError):
                sizes.append((pixels := self._prepared(index)).nbytes)
                cache.put(index, pixels)
        if sizes and np.mean(sizes) * len(self.images) <= cache.capacity_bytes:
            self.cache = cache

    def _cached(self, index: int) -> Pixels:
        if (pixels := self.cache.get(index) if self.cache else None) is None:
            pixels = self._prepared(index)
            if self.cache:
                self.cache.put(index, pixels)
        return pixels

    def _filter(self, rng: np.random.Generator | None) -> str | None:
        return _FILTERS[rng.integers(len(_FILTERS))] if rng and self._varies_filters else None

    def _pixels(self, index: int, rng: np.random.Generator | None, crops: bool) -> Pixels:
        pixels = self._cached(index)
        if not self._keeps_frames:
            return pixels
        box = self.preprocessing.box_in(*pixels.shape[:2])
        if self._least_area:
            aspect = (box[3] - box[1]) / (box[2] - box[0])
            box = random_crop(aspect, self._least_area, rng) if rng and crops else (0, 0, 1, 1)
        return resized(pixels, self.preprocessing, box, self._filter(rng))

    def _example(
        self, position: int, rng: np.random.Generator | None, crops: bool
    ) -> tuple[Pixels, NDArray[np.generic]]:
        return self._pixels(self.images.indices[position], rng, crops), self.images.labels[position]

    def size(self, varied: bool, crops: bool) -> tuple[int, int]:
        return self.preprocessing.input_size

    def _labels(self, found: list[NDArray[np.generic] | None], varied: bool) -> NDArray[np.generic]:
        return np.array([UNREADABLE if label is None else label for label in found], np.int64)

    def augmented(self, images: Tensor, rng: np.random.Generator, cropped: bool) -> Tensor:
        """With what is left to do once a batch is on the device."""
        return augment_batch(images, self._augment, rng, cropped)

    def __getitem__(self, order: Order) -> Decoded:
        (positions, seed, crops), settings = order, self.preprocessing
        rng = np.random.default_rng(seed) if seed else None
        size = self.size(bool(seed), crops)
        pixels = np.zeros((len(positions), *size, len(settings.mean)), np.uint8)
        labels: list[NDArray[np.generic] | None] = [None] * len(positions)
        problems = []
        for slot, position in enumerate(positions):
            try:
                pixels[slot], labels[slot] = self._example(position, rng, crops)
            except UnreadableImageError as error:
                problems.append(type(error)(str(error)))  # Its traceback holds the image.
        batch = torch.from_numpy(pixels), torch.from_numpy(self._labels(labels, bool(seed)))
        if get_worker_info():
            # The queue would do this in a thread whose failure nobody hears of.
            for tensor in batch:
                tensor.share_memory_()
        return *batch, problems

    def batches(self, orders: Iterable[Order], ranks: Shard) -> Iterator[Decoded]:
        cores = (os.cpu_count() or 1) // ranks.local_size
        workers = 1 if ranks.device.type == "cpu" else min(max(cores - 1, 1), _MAX_WORKERS)
        workers = workers if ranks.workers is None else ranks.workers
        if not workers or (isinstance(orders, list) and len(orders) < 3):
            return map(self.__getitem__, orders)
        forks = (get_start_method(allow_none=True) or get_all_start_methods()[0]) == "fork"
        is_few = isinstance(orders, list) and len(self.images) <= _FEW_IMAGES
        if self.cache or is_few or not forks:
            # A process that is spawned would run the user's script again. Their own data set may
            # not be safe to read from several threads.
            return self._from_threads(orders, workers if self.images.store.encoded else 1)
        return self._from_processes(orders, workers, pin=ranks.device.type == "cuda")

    def _from_threads(self, orders: Iterable[Order], threads: int) -> Iterator[Decoded]:
        """They share the cache, and the libraries release the interpreter while they work."""
        pool = ThreadPoolExecutor(threads)
        due: deque[Future[Decoded]] = deque()
        try:
            for order in orders:
                due.append(pool.submit(self.__getitem__, order))
                if len(due) > 2 * threads:
                    yield due.popleft().result()
            while due:
                yield due.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _from_processes(
        self, orders: Iterable[Order], workers: int, pin: bool
    ) -> Iterator[Decoded]:
        try:
            yield from DataLoader(
                self,
                batch_size=None,
                sampler=orders,
                num_workers=workers,
                timeout=BATCH_TIMEOUT_S,
                worker_init_fn=_leave_process_group,
                pin_memory=pin,
                generator=torch.Generator(),
            )
        except (ConnectionError, EOFError):
            # A worker died while handing over a batch. torch's report of that ends this wait.
            time.sleep(_WORKER_DEATH_S)
            raise


def _leave_process_group(worker: int) -> None:
    """A signal to the whole group must leave the workers alive until the checkpoint is written."""
    os.setpgrp()
    opencv().setNumThreads(0)  # Its threads do not survive a fork.
