"""Device memory, a stream and events: through torch, or pycuda where torch cannot use the card."""

from __future__ import annotations

import gc
import importlib
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from densenas.core.cards import Card
from densenas.core.errors import DensenasError, require
from densenas.latency.timing.install_advice import install_advice
from densenas.latency.timing.machine import this_machine

if TYPE_CHECKING:
    from typing import Self

    from numpy.typing import NDArray

Launch = Callable[[], object]
_OUT_OF_MEMORY = ("out of memory", "outofmemory", "failed to allocate", "alloc_failed")
MEMORY_FIX = "Lower --batch-size or --workspace-mb, or stop other processes on the card."


def ran_out_of_memory(message: str) -> bool:
    return any(sign in message.lower() for sign in _OUT_OF_MEMORY)


def release_training_memory() -> None:
    """TensorRT skips the tactics that do not fit beside what torch holds in reserve."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def device_errors() -> Iterator[None]:
    """Each library reports a full card with a class of its own, so go by the message."""
    try:
        yield
    except DensenasError:
        raise
    except Exception as error:
        if ran_out_of_memory(str(error)):
            raise DensenasError(f"The device ran out of memory. {MEMORY_FIX}") from None
        raise


@dataclass(frozen=True)
class Buffer:
    """Device memory, which lives as long as this object does."""

    address: int
    owner: Any


class Stream(ABC):
    """A stream of our own: the default one synchronises with everything else."""

    index: int
    handle: int
    launch_ms = 0.0  # The host's time for queueing the work that was last timed.

    def _queue(self, launch: Launch) -> None:
        began_s = time.perf_counter()
        launch()
        self.launch_ms = (time.perf_counter() - began_s) * 1e3

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    @abstractmethod
    def allocate(self, size_bytes: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Copy to the start of `buffer`, in order with the stream's work."""

    @abstractmethod
    def read(self, buffer: Buffer, out: NDArray[Any]) -> None:
        """Fill `out` from the start of `buffer`, once the stream's work is done."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def time_ms(self, launch: Launch) -> float:
        """The time between two events around the work that `launch` queues."""

    def capture(self, launch: Launch) -> Launch:
        """A function that replays that work as a CUDA graph."""
        raise DensenasError(
            "pycuda has no CUDA graphs. Leave out --cuda-graphs, or install a torch that can use "
            "this card."
        )


@lru_cache(maxsize=None)
def _primary_context(driver: Any, index: int) -> Any:
    """TensorRT and torch use the primary context, and a second one would break their calls.

    It is kept for as long as the process lives. pycuda releases a context that is dropped, and
    TensorRT's builder and runtime, which every stage shares, would be left without theirs.
    """
    driver.init()
    return driver.Device(index).retain_primary_context()


class PycudaStream(Stream):
    def __init__(self, index: int, driver: Any) -> None:
        self.index, self._driver = index, driver
        self._context = _primary_context(driver, index)
        self._context.push()
        self._stream = driver.Stream()
        self.handle = self._stream.handle
        self._start, self._end = driver.Event(), driver.Event()

    def __exit__(self, *error: object) -> None:
        self._context.pop()

    def allocate(self, size_bytes: int) -> Buffer:
        memory = self._driver.mem_alloc(size_bytes)
        return Buffer(int(memory), memory)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        source = np.ascontiguousarray(values)
        self._driver.memcpy_htod_async(buffer.owner, source, self._stream)
        self.synchronize()

    def read(self, buffer: Buffer, out: NDArray[Any]) -> None:
        self.synchronize()
        self._driver.memcpy_dtoh(out, buffer.owner)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def time_ms(self, launch: Launch) -> float:
        self._start.record(self._stream)
        self._queue(launch)
        self._end.record(self._stream)
        self._end.synchronize()
        return float(self._start.time_till(self._end))


def _in_torch(card: Card) -> Stream | str:
    """Or why torch cannot give one."""
    try:  # torch is slow to import, and a device may have none.
        torch_stream = importlib.import_module(f"{__package__}.torch_stream")
    except ImportError:
        return ""
    found: Stream | str = torch_stream.stream_or_problem(card.index)
    return found


def open_stream(card: Card) -> Stream:
    if isinstance(found := _in_torch(card), Stream):
        return found
    install = install_advice(["pycuda"], this_machine(), card)
    if found:
        install = f"Device memory needs torch or pycuda. {found} Or install pycuda. {install}"
    return PycudaStream(card.index, require("pycuda.driver", install))
