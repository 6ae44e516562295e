"""ONNX Runtime, on the CPU or, with IO binding, on CUDA."""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import DensenasError, UnavailableError, require
from densenas.latency.timing.gpu.streams import Stream, device_errors, open_stream
from densenas.latency.timing.install_advice import install_advice
from densenas.latency.timing.machine import this_machine
from densenas.latency.timing.nodes import NodeTime, medians
from densenas.latency.timing.runner import Runner, fixed_dims, timing_input, tried
from densenas.latency.timing.runtime import Runtime, RuntimeSettings

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats

# Its official builds report to Microsoft, unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_KERNEL = "_kernel_time"
_CONTAINERS = "If", "Loop", "Scan"  # The nodes inside them are timed too.


@lru_cache(maxsize=None)
def _share_one_arena(ort: Any) -> None:
    """Otherwise every loaded graph keeps its own scratch memory."""
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))


class OnnxRuntime(Runtime):
    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        first = "First run `pip uninstall -y onnxruntime onnxruntime-gpu`. " * bool(self.card)
        self._install = first + install_advice(["onnxruntime"], this_machine(), self.card)
        self.ort = require("onnxruntime", self._install)
        if self.card:
            if _CUDA not in self.ort.get_available_providers():
                raise UnavailableError(f"This onnxruntime is the CPU build. {self._install}")
            with redirect_stdout(sys.stderr):  # It prints what it cannot find.
                getattr(self.ort, "preload_dlls", lambda: None)()  # New in 1.21.
            self.stream = self.resources.enter_context(open_stream(self.card))
        else:
            _share_one_arena(self.ort)

    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        options: dict[str, bool | int | str] = {"graph_optimization": "all"}
        if self.card:
            options["cudnn_conv_algo_search"] = "EXHAUSTIVE"
        elif self.settings.threads > 1:
            options["spin_between_runs"] = False
        return {"onnxruntime": self.ort.__version__}, options

    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        runner = self._runner(self._session(graph))
        return runner if for_timing else tried(runner)

    def profile(self, graph: bytes | Path, frames: int, period_s: float) -> list[NodeTime]:
        if self.card:
            raise DensenasError(
                "On a GPU, ONNX Runtime's profiler times the launches and not the work. Give "
                "`latency measure` --backend tensorrt, or leave out --layers."
            )
        with tempfile.TemporaryDirectory() as folder:
            session = self._session(graph, profile_in=Path(folder))
            self.run_paced([self._runner(session)], [frames], 0, period_s)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        calls: list[list[NodeTime]] = [[]]
        for event in events:
            if event["name"] == "model_run":  # It is written when the call has ended.
                calls.append([])
            elif event["name"].endswith(_KERNEL) and event["args"]["op_name"] not in _CONTAINERS:
                name = event["name"][: -len(_KERNEL)]
                calls[-1].append(NodeTime(name, event["args"]["op_name"], event["dur"] / 1e3))
        return medians(calls[1:-1])

    def _runner(self, session: Any) -> Runner:
        feeds = {
            item.name: timing_input(
                fixed_dims(item.name, item.shape, self.settings.batch_size), _dtype(item.type)
            )
            for item in session.get_inputs()
        }
        with device_errors():
            if self.stream:
                return _CudaRunner(self.ort, session, feeds, self.stream)
            return _CpuRunner(session, feeds)

    def _session(self, model: bytes | Path, profile_in: Path | None = None) -> Any:
        options = self.ort.SessionOptions()
        if profile_in:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "nodes")
        options.intra_op_num_threads = self.settings.threads
        options.log_severity_level = 3
        # Idle threads of one graph would otherwise spin while the next is timed.
        entries = ["force_spinning_stop"]
        provider: tuple[str, dict[str, str]] = (_CPU, {})
        if self.stream:
            # Without this entry, a provider that fails to load leaves the graph on the CPU.
            entries.append("disable_cpu_ep_fallback")
            provider = (_CUDA, self._cuda_options(self.stream))
        else:
            entries += ["use_env_allocators", "use_device_allocator_for_initializers"]
            entries += ["x64quantprecision"] * self.settings.exact_sums
        for entry in entries:
            options.add_session_config_entry(f"session.{entry}", "1")
        try:
            session = self.ort.InferenceSession(model, options, [provider], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            on_gpu = f" It must run wholly on the GPU. If CUDA failed to load: {self._install}"
            fix = on_gpu if self.stream else " Check that it is a whole, valid ONNX file."
            raise DensenasError(f"ONNX Runtime cannot load the graph: {error}{fix}") from None
        if session.get_providers()[0] != provider[0]:
            raise UnavailableError(f"ONNX Runtime could not start CUDA. {self._install}")
        return session

    def _cuda_options(self, stream: Stream) -> dict[str, str]:
        return {
            "device_id": str(stream.index),
            "user_compute_stream": str(stream.handle),
            "use_tf32": str(int(self.settings.precision == "tf32")),
            "enable_cuda_graph": str(int(self.settings.cuda_graphs)),
            "cudnn_conv_algo_search": "EXHAUSTIVE",
            "arena_extend_strategy": "kSameAsRequested",
        }


def _dtype(name: str) -> Any:
    """The numpy type of a name such as `tensor(float)`."""
    if not (match := re.fullmatch(r"tensor\((float|double|bool|float16|u?int\d+)\)", name)):
        raise DensenasError(f"The model takes a {name}. Only tensors of numbers can be timed.")
    return np.dtype("float32" if match[1] == "float" else match[1])


class _CpuRunner(Runner):
    def __init__(self, session: Any, feeds: dict[str, Floats]) -> None:
        self._session, self.feeds = session, feeds

    def time_ms(self) -> float:
        start = time.perf_counter()
        self._session.run(None, self.feeds)
        return (time.perf_counter() - start) * 1e3

    def outputs(self, images: Floats) -> list[Floats]:
        return [*self._session.run(None, {next(iter(self.feeds)): images})]


class _CudaRunner(Runner):
    def __init__(self, ort: Any, session: Any, feeds: dict[str, Floats], stream: Stream) -> None:
        self._session, self._stream, self.feeds = session, stream, feeds
        self._binding = session.io_binding()
        self._inputs = [
            ort.OrtValue.ortvalue_from_numpy(values, "cuda", stream.index)
            for values in feeds.values()
        ]
        for name, value in zip(feeds, self._inputs):
            self._binding.bind_ortvalue_input(name, value)
        names = [item.name for item in session.get_outputs()]
        for name in names:
            self._binding.bind_output(name, "cuda", stream.index)
        # One run outside any CUDA graph allocates the outputs; their addresses then stay fixed.
        uncaptured = ort.RunOptions()
        uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        session.run_with_iobinding(self._binding, uncaptured)
        self._options = ort.RunOptions()
        # The closing event must follow the last kernel, not the host's wait for it.
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def _launch(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)

    def time_ms(self) -> float:
        with device_errors():
            return self._stream.time_ms(self._launch)

    def outputs(self, images: Floats) -> list[Floats]:
        with device_errors():
            self._inputs[0].update_inplace(np.ascontiguousarray(images))
            self._binding.synchronize_inputs()
            self._launch()
            self._stream.synchronize()
            return [*map(np.array, self._binding.copy_outputs_to_cpu())]
