"""Batches of pixels, decoded and cropped ahead of their use: by threads, or by worker processes."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_all_start_methods, get_start_method

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from densenas.core.sources.model_header import Preprocessing
from densenas.search.data.augmentation import LEAST_AREA, random_crop
from densenas.search.data.decoding import UnreadableImageError, evaluation_box, resized
from densenas.search.data.image_cache import ImageCache
from densenas.search.data.images import Images
from densenas.search.data.shard import Shard
from densenas.search.data.stores import Indices, Pixels

UNREADABLE = -100  # The label that the loss ignores.
BATCH_TIMEOUT_S = 300.0
# Positions in the set, and the seed of their crops.
Order = tuple[Indices, tuple[int, ...] | None]
# Pixels, labels, and what could not be read.
Decoded = tuple[Tensor, Tensor, list[str]]
_MAX_WORKERS = 8
_WORKER_DEATH_S = 5.0


class Decoder(Dataset[Decoded]):
    """A batch is the same with the `cache` and without it."""

    def __init__(
        self, images: Images, preprocessing: Preprocessing, least_area: float | None
    ) -> None:
        """With a `least_area`, it makes random crops."""
        self.images, self.preprocessing = images, preprocessing
        self._least_area = least_area
        self.cache: ImageCache | None = None

    def _prepared(self, index: int) -> Pixels:
        """All the work that is the same in every epoch."""
        settings, side_px = self.preprocessing, max(self.preprocessing.input_size)
        # Twice the size that is needed, since a reduced decode is a rougher filter than ours.
        image = self.images.store.open(index, 2 * side_px, settings.pixel_range)
        if self._least_area is None:
            return resized(image, settings, evaluation_box(image, settings))
        # The smallest crop still has all the pixels that the network takes.
        height, width = settings.input_size
        scale = max(height / image.height, width / image.width) / math.sqrt(self._least_area)
        if scale < 1 and self._least_area > LEAST_AREA["paper"]:
            size = round(scale * image.width), round(scale * image.height)
            image = image.resize(size, Image.Resampling.BICUBIC)
        return np.asarray(image)

    def cache_if_it_fits(self, ranks: Shard) -> None:
        """Judged by a few images. A set as large as ImageNet is decoded as it is due."""
        sizes, cache = [], ImageCache(ranks.local_size)
        for index in self.images.indices[:: 1 + len(self.images) // 8]:
            with suppress(UnreadableImageError):
                sizes.append((pixels := self._prepared(index)).nbytes)
                cache.put(index, pixels)
        if sizes and np.mean(sizes) * len(self.images) <= cache.capacity_bytes:
            self.cache = cache

    def _pixels(self, index: int, rng: np.random.Generator | None) -> Pixels:
        if (pixels := self.cache.get(index) if self.cache else None) is None:
            pixels = self._prepared(index)
            if self.cache:
                self.cache.put(index, pixels)
        if self._least_area is None:
            return pixels
        image = Image.fromarray(pixels)
        left, top, right, bottom = evaluation_box(image, self.preprocessing)
        aspect = (bottom - top) / (right - left)
        box = random_crop(aspect, self._least_area, rng) if rng else (0, 0, 1, 1)
        return resized(image, self.preprocessing, box)

    def __getitem__(self, order: Order) -> Decoded:
        (positions, crop_seed), settings = order, self.preprocessing
        rng = np.random.default_rng(crop_seed) if crop_seed else None
        pixels = np.zeros((len(positions), *settings.input_size, len(settings.mean)), np.uint8)
        labels, problems = self.images.labels[positions], []
        for slot, index in enumerate(self.images.indices[positions]):
            try:
                pixels[slot] = self._pixels(index, rng)
            except UnreadableImageError as error:
                labels[slot] = UNREADABLE
                problems.append(str(error))
        batch = torch.from_numpy(pixels), torch.from_numpy(labels)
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
        if self.cache:
            return self._from_threads(orders, workers)
        if (get_start_method(allow_none=True) or get_all_start_methods()[0]) != "fork":
            # A process that is spawned would run the user's script again. Their own data set may
            # not be safe to read from several threads.
            return self._from_threads(orders, workers if self.images.store.encoded else 1)
        return self._from_processes(orders, workers, pin=ranks.device.type == "cuda")

    def _from_threads(self, orders: Iterable[Order], threads: int) -> Iterator[Decoded]:
        """They share the cache, and Pillow releases the interpreter while it works."""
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
