"""Batches on the device. Each depends on the seed and its step alone, so resuming is exact."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from densenas.core.errors import DensenasError
from densenas.core.model import Preprocessing
from densenas.core.primitives import Shape
from densenas.core.progress import log
from densenas.search.data.augmentation import (
    PAPER_CROP_FRACTION,
    Augment,
    augment_batch,
    random_crop,
)
from densenas.search.data.decoding import UnreadableImageError, evaluation_box, resized
from densenas.search.data.images import Images
from densenas.search.data.shard import Shard
from densenas.search.data.stores import ArrayStore, Indices

UNREADABLE = -100  # The label that the loss ignores.
Batch = tuple[Tensor, Tensor]
# Positions in the set, and the seed of their crops.
_Order = tuple[Indices, tuple[int, ...] | None]
_Raw = tuple[Tensor, Tensor, list[str]]
_SMALL_PIXELS = 64 * 64
_MAX_CACHED_BYTES = 256 * 2**20
_MAX_WORKERS = 8
_WORKER_DEATH_S = 5.0
BATCH_TIMEOUT_S = 300.0


def preprocessing_for(images: Images, shape: Shape, augment: Augment) -> Preprocessing:
    """With the channel statistics of a few hundred of the training images."""
    if shape.channels not in (1, 3):
        raise DensenasError(f"Images have 1 or 3 channels, not {shape.channels}. Set --channels.")
    size, ones = (shape.height, shape.width), (1.0,) * shape.channels
    bare = Preprocessing(input_size=size, mean=ones, std=ones)
    pixels = np.stack([resized(image, bare) for image in images.probe(256, max(size))])
    values = pixels.reshape(-1, shape.channels)[:: 1 + pixels.size // 2**22] / 255
    return bare.replace(
        mean=values.mean(0).round(4).tolist(),
        std=np.maximum(values.std(0), 0.01).round(4).tolist(),
        crop_fraction=PAPER_CROP_FRACTION if augment == "paper" else None,
    )


class _Decoder(Dataset[_Raw]):
    """Decodes whole batches, perhaps in a worker process."""

    def __init__(self, images: Images, preprocessing: Preprocessing) -> None:
        self.images, self.preprocessing = images, preprocessing

    def __getitem__(self, order: _Order) -> _Raw:
        (positions, crop_seed), settings = order, self.preprocessing
        rng = np.random.default_rng(crop_seed) if crop_seed else None
        pixels = np.zeros((len(positions), *settings.input_size, len(settings.mean)), np.uint8)
        labels, problems = self.images.labels[positions], []
        # Twice the size that is needed, since a reduced decode is a rougher filter than ours.
        needed_px = 2 * max(settings.input_size)
        for slot, index in enumerate(self.images.indices[positions]):
            try:
                image = self.images.store.open(index, needed_px)
            except UnreadableImageError as error:
                labels[slot] = UNREADABLE
                problems.append(str(error))
                continue
            aspect = image.width / image.height
            box = random_crop(aspect, rng) if rng else evaluation_box(image, settings)
            pixels[slot] = resized(image, settings, box)
        batch = torch.from_numpy(pixels), torch.from_numpy(labels)
        if get_worker_info():
            # The queue would do this in a thread whose failure nobody hears of.
            for tensor in batch:
                tensor.share_memory_()
        return *batch, problems


def _leave_process_group(worker: int) -> None:
    """A signal to the whole group must leave the workers alive until the checkpoint is written."""
    if sys.platform != "win32":
        os.setpgrp()


def _received(loader: Iterable[_Raw]) -> Iterator[_Raw]:
    try:
        yield from loader
    except (ConnectionError, EOFError):
        # A worker died while handing over a batch. torch's report of that interrupts this wait.
        time.sleep(_WORKER_DEATH_S)
        raise


ShardT = TypeVar("ShardT", bound=Shard)


class Feed(Generic[ShardT]):
    """Small images wait on the device, decoded; others are decoded by workers as they are due."""

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        ranks: ShardT,
        augment: Augment = "none",
        balance: bool = False,
    ) -> None:
        self.images, self.ranks, self.augment, self.balance = images, ranks, augment, balance
        self.unreadable: set[str] = set()
        self.waited_s = 0.0
        if augment == "paper":
            preprocessing = preprocessing.replace(crop_fraction=None)
        self._decoder = _Decoder(images, preprocessing)
        mean, std = (
            torch.tensor(v).view(1, -1, 1, 1) for v in (preprocessing.mean, preprocessing.std)
        )
        self._mean, self._std = (255 * mean).to(ranks.device), (255 * std).to(ranks.device)
        self._cache = self._decode_all(preprocessing)

    def _decode_all(self, preprocessing: Preprocessing) -> Batch | None:
        images, (height, width) = self.images, preprocessing.input_size
        shape = (height, width, len(preprocessing.mean))
        if height * width > _SMALL_PIXELS or len(images) * np.prod(shape) > _MAX_CACHED_BYTES:
            return None
        store, uncropped = images.store, preprocessing.crop_fraction is None
        if isinstance(store, ArrayStore) and store.pixels.shape[1:] == shape and uncropped:
            pixels, labels = (
                torch.from_numpy(store.pixels[images.indices]),
                torch.tensor(images.labels),
            )
            return pixels.to(self.ranks.device), labels.to(self.ranks.device)
        chunks = np.array_split(np.arange(len(images)), 1 + len(images) // 256)
        parts = list(self._decoded([(chunk, None) for chunk in chunks]))
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    def _decoded(self, orders: Iterable[_Order]) -> Iterator[Batch]:
        device, few = self.ranks.device, isinstance(orders, list) and len(orders) < 3
        cores = (os.cpu_count() or 1) // self.ranks.local_size
        workers = 0 if few else 1 if device.type == "cpu" else min(max(cores - 1, 1), _MAX_WORKERS)
        if self.ranks.workers is not None and not few:
            workers = self.ranks.workers
        loader = DataLoader(
            self._decoder,
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            timeout=BATCH_TIMEOUT_S if workers else 0,
            worker_init_fn=_leave_process_group,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for pixels, labels, problems in _received(loader):
            for problem in sorted(set(problems) - self.unreadable):
                self.unreadable.add(problem)
                log.warning("%s It is left out (%d so far).", problem, len(self.unreadable))
            yield pixels.to(device, non_blocking=True), labels.to(device, non_blocking=True)

    def _fetched(self, orders: Iterable[_Order]) -> Iterator[Batch]:
        """Normalised float NCHW images, channels-last."""
        if self._cache:
            pixels, labels = self._cache
            picks = (torch.from_numpy(p).to(pixels.device, non_blocking=True) for p, _ in orders)
            raw: Iterator[Batch] = ((pixels[pick], labels[pick]) for pick in picks)
        else:
            raw = self._decoded(orders)
        asked_s = time.perf_counter()
        for batch, targets in raw:
            self.waited_s += time.perf_counter() - asked_s
            yield (batch.permute(0, 3, 1, 2).float() - self._mean) / self._std, targets
            asked_s = time.perf_counter()

    def steps_per_epoch(self, batch_size: int) -> int:
        return max(1, len(self.images) // batch_size)

    def _orders(self, batch_size: int, seed: int, start: int) -> Iterator[_Order]:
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
                crop_seed = (seed, 2, step, self.ranks.rank) if self.augment == "paper" else None
                yield batch[self.ranks.rank :: self.ranks.size], crop_seed

    def shuffled(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Batch]:
        """This rank's part of every batch from step `start` on, augmented, without end."""
        batches = self._fetched(self._orders(batch_size, seed, start))
        for step, (images, labels) in enumerate(batches, start):
            rng = np.random.default_rng([seed, 3, step, self.ranks.rank])
            images = augment_batch(images, self.augment, rng, cropped=self._cache is None)
            yield self._laid_out(images), labels

    def once(self, batch_size: int) -> Iterator[Batch]:
        """Each image once, on one rank, in even batches of mixed classes, as norms may need."""
        mine = np.random.default_rng(0).permutation(len(self.images))[
            self.ranks.rank :: self.ranks.size
        ]
        parts = np.array_split(mine, -(-len(mine) // batch_size)) if len(mine) else []
        orders: list[_Order] = [(part, None) for part in parts]
        return ((self._laid_out(images), labels) for images, labels in self._fetched(orders))

    def _laid_out(self, images: Tensor) -> Tensor:
        # `contiguous` would leave a single channel's strides as they are, and the layout ambiguous.
        return torch.empty_like(images, memory_format=self.ranks.layout).copy_(images)
