"""Device memory, a stream and events, through torch."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from densenas.core.networks.devices import torch_problem
from densenas.latency.timing.gpu.streams import Buffer, Launch, Stream


def _bytes_of(values: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(values.reshape(-1).view(np.uint8))


class TorchStream(Stream):
    """While it is open, it is torch's current stream."""

    def __init__(self, index: int) -> None:
        self.index, self.device = index, torch.device("cuda", index)
        self._open = ExitStack()
        self._open.enter_context(torch.cuda.device(index))
        self._stream = torch.cuda.Stream(self.device)
        self._open.enter_context(torch.cuda.stream(self._stream))
        self.handle = self._stream.cuda_stream
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def allocate(self, size_bytes: int) -> Buffer:
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        return Buffer(memory.data_ptr(), memory)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        buffer.owner[: values.nbytes].copy_(_bytes_of(np.ascontiguousarray(values)))

    def read(self, buffer: Buffer, out: NDArray[Any]) -> None:
        self.synchronize()
        _bytes_of(out).copy_(buffer.owner[: out.nbytes])

    def synchronize(self) -> None:
        self._stream.synchronize()

    def time_ms(self, launch: Launch) -> float:
        self._start.record(self._stream)
        self._queue(launch)
        self._end.record(self._stream)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))

    def capture(self, launch: Launch) -> Launch:
        # What a first call sets up cannot be captured.
        for _ in range(3):
            launch()
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            launch()
        return graph.replay


def stream_or_problem(index: int) -> TorchStream | str:
    return torch_problem(index) or TorchStream(index)
