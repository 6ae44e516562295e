"""From a decoded frame to an answer. Evaluation and timing share this resize."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.resize import opencv, resize
from densenas.latency.timing.runner import Runner

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats


@dataclass(frozen=True)
class FramePath:
    """`frame` is height, width and channels. Without a `mean`, the graph itself normalises."""

    frame: Sequence[int]
    input_size: Sequence[int]
    interpolation: str
    box: Sequence[float]
    mean: Sequence[float] = ()
    std: Sequence[float] = ()


class FrameRunner(Runner):
    """By the clock on the wall, so transfers to and from a card count."""

    def __init__(self, network: Runner, path: FramePath, batch_size: int) -> None:
        self._network, self._path = network, path
        shape = path.frame if path.frame[2] > 1 else path.frame[:2]
        self._frames = [np.random.default_rng(0).integers(0, 256, shape, np.uint8)] * batch_size
        self._mean, self._std = (
            255 * np.array(values, np.float32).reshape(-1, 1, 1) for values in (path.mean, path.std)
        )

    def time_ms(self) -> float:
        path, start = self._path, time.perf_counter()
        images = [resize(f, path.input_size, path.interpolation, path.box) for f in self._frames]
        batch: Any = np.stack(images) if images[1:] else images[0]
        batch = batch.reshape(len(images), *path.input_size, -1)
        if path.mean:
            planes = np.ascontiguousarray(batch.transpose(0, 3, 1, 2), np.float32)
            batch = (planes - self._mean) / self._std
        self._network.infer(batch).argmax(1)
        return (time.perf_counter() - start) * 1e3

    def outputs(self, images: Floats) -> list[Floats]:
        return self._network.outputs(images)


class DecodingRunner(Runner):
    def __init__(self, file: bytes) -> None:
        self._cv2, self._file = opencv(), np.frombuffer(file, np.uint8)

    def time_ms(self) -> float:
        start = time.perf_counter()
        self._cv2.imdecode(self._file, self._cv2.IMREAD_UNCHANGED)
        return (time.perf_counter() - start) * 1e3

    def outputs(self, images: Floats) -> list[Floats]:
        raise DensenasError("Decoding a file gives no answers.")
