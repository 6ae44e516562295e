"""TensorRT, with device memory and events from torch or pycuda."""

from __future__ import annotations

import ctypes
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.cards import Card
from densenas.core.errors import DensenasError, UnavailableError, require
from densenas.latency.backends.tensorrt.engines import Engines, check_supported
from densenas.latency.backends.tensorrt.messages import SKIPPED_TACTICS
from densenas.latency.timing.gpu.streams import Buffer, Stream, device_errors, open_stream
from densenas.latency.timing.install_advice import install_advice
from densenas.latency.timing.machine import this_machine
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner, fixed_dims, timing_input
from densenas.latency.timing.runtime import Runtime, RuntimeSettings

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats

# By name, since `tensorrt.nptype` in 8.6 uses aliases that numpy has dropped.
_DTYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}


def _import_tensorrt(card: Card) -> Any:
    advice = install_advice(["tensorrt"], this_machine(), card)
    try:
        return require("tensorrt", advice)
    except UnavailableError as error:
        # 8.6 hides why its libraries do not load, and then blames whichever is asked for first.
        if re.search(r"lib(nv|cudnn)\w*\.so\.8", str(error)) and not _has_cudnn_8():
            raise UnavailableError(
                "TensorRT 8.6 needs cuDNN 8, and libcudnn.so.8 cannot be found. torch's cuDNN 9 "
                f"does not do. {advice}"
            ) from None
        raise


def _has_cudnn_8() -> bool:
    """TensorRT looks in the package that pip installs, and then where the system does."""
    if any(Path(folder, "nvidia/cudnn/lib/libcudnn.so.8").exists() for folder in sys.path):
        return True
    try:
        return bool(ctypes.CDLL("libcudnn.so.8"))
    except OSError:
        return False


class TensorRTRuntime(Runtime):
    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        card = self.card
        assert card is not None
        trt = _import_tensorrt(card)
        self.version = str(trt.__version__)
        check_supported(self.version, card)
        # This makes the card current, which TensorRT needs before it builds anything.
        self.stream: Stream = self.resources.enter_context(open_stream(card))
        name = re.sub(r"[^\w.]+", "-", f"{card.name} {card.driver} {self.version}")
        timing_cache = Path(settings.cache_folder).expanduser() / "tensorrt" / f"{name}.cache"
        self.engines = Engines(trt, settings, timing_cache)

    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        options = {k: getattr(self.settings, k) for k in ("workspace_mb", "optimization_level")}
        return {"tensorrt": self.version}, options

    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        if for_timing and isinstance(graph, bytes):
            return self.load_engine(self.engines.built(graph))
        return self.load_engine(self.engines.build(graph))

    def build_engine(self, graph: bytes, batch_range: tuple[int, int] | None) -> bytes:
        return self.engines.build(graph, batch_range)

    def warnings(self) -> list[str]:
        return [SKIPPED_TACTICS] * self.engines.skipped_tactics

    def load_engine(self, engine: bytes) -> Runner:
        with device_errors():
            return _EngineRunner(self.engines, self.engines.load(engine), self.stream)

    def profile(self, graph: bytes | Path, frames: int, period_s: float) -> list[NodeTime]:
        return self.profile_engine(self.engines.build(graph), frames, period_s)

    def profile_engine(self, engine: bytes, frames: int, period_s: float) -> list[NodeTime]:
        reported: list[NodeTime] = []
        base: Any = self.engines.trt.IProfiler

        class Profiler(base):  # type: ignore[misc]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                reported.append(NodeTime(layer_name, "", ms))

        def last_call() -> list[NodeTime]:
            found = [*{node.name: node for node in reported}.values()]
            reported.clear()
            return found

        with device_errors():
            runner = _EngineRunner(self.engines, self.engines.load(engine), self.stream, Profiler())
            return self._profiled(runner, last_call, frames, period_s)


class _EngineRunner(Runner):
    def __init__(self, engines: Engines, engine: Any, stream: Stream, profiler: Any = None) -> None:
        self._checked, self._stream = engines.checked, stream
        self._context = context = self._checked(engine.create_execution_context(), "make a context")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        is_input = engines.trt.TensorIOMode.INPUT
        inputs = [name for name in names if engine.get_tensor_mode(name) == is_input]
        batch_size = engines.settings.batch_size
        for name in inputs:
            dims = fixed_dims(name, list(engine.get_tensor_shape(name)), batch_size)
            self._checked(context.set_input_shape(name, dims), f"run at batch {batch_size}")
        self._tensors: dict[str, tuple[Buffer, tuple[int, ...], Any]] = {}
        for name in names:
            dims, kind = tuple(context.get_tensor_shape(name)), engine.get_tensor_dtype(name).name
            if kind not in _DTYPES or min(dims, default=0) < 0:
                raise DensenasError(
                    f"The tensor '{name}' ({kind}, {dims}) has a type or a data-dependent shape "
                    "that cannot be timed. Export the model without its post-processing."
                )
            values = timing_input(dims, _DTYPES[kind])
            buffer = stream.allocate(values.nbytes)
            if name in inputs:
                stream.write(buffer, values)
                self.feeds = {**self.feeds, name: values}
            self._checked(context.set_tensor_address(name, buffer.address), f"bind '{name}'")
            self._tensors[name] = buffer, dims, values.dtype
        self._input, self._outputs = inputs[0], [name for name in names if name not in inputs]
        if profiler:  # It waits for the card in each call, which a CUDA graph cannot do.
            context.profiler = self._profiler = profiler
        as_graph = engines.settings.cuda_graphs and not profiler
        self._replay = stream.capture(self._launch) if as_graph else None

    def _launch(self) -> None:
        self._checked(self._context.execute_async_v3(self._stream.handle), "run the engine")

    def time_ms(self) -> float:
        with device_errors():
            return self._stream.time_ms(self._replay or self._launch)

    def outputs(self, images: Floats) -> list[Floats]:
        buffer, dims, dtype = self._tensors[self._input]
        found = []
        with device_errors():
            self._stream.write(buffer, images.astype(dtype).reshape(dims))
            (self._replay or self._launch)()
            for result, result_dims, result_dtype in map(self._tensors.__getitem__, self._outputs):
                self._stream.read(result, out := np.empty(result_dims, result_dtype))
                found.append(out.astype(np.float32))
        return found
