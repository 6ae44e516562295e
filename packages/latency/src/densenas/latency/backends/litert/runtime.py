"""LiteRT's interpreter, or that of the older tflite-runtime, which many boards have."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from densenas.core.errors import DensenasError, log, require
from densenas.latency.timing.machine import is_installed
from densenas.latency.timing.runner import Runner, fixed_dims, timing_input, tried
from densenas.latency.timing.runtime import Runtime, RuntimeSettings

if TYPE_CHECKING:
    from densenas.core.graphs.weights import Floats

INSTALL = "Install it with `pip install ai-edge-litert`, or the [litert] extra."


def outside_xnnpack(interpreter: Any) -> set[str]:
    """The kinds of node that lie between no delegate's inputs and its outputs."""
    nodes = interpreter._get_ops_details()
    own = {int(out): n for n in nodes if n["op_name"] != "DELEGATE" for out in n["outputs"]}
    for delegate in (node for node in nodes if node["op_name"] == "DELEGATE"):
        inputs, due = set(delegate["inputs"]), list(delegate["outputs"])
        while due:
            if (tensor := due.pop()) not in inputs and tensor in own:
                due += list(own.pop(tensor)["inputs"])
    return {node["op_name"] for node in own.values()}


class LiteRTRuntime(Runtime):
    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        older = is_installed("tflite_runtime") and not is_installed("ai_edge_litert")
        package = "tflite_runtime" if older else "ai_edge_litert"
        self._version = "tflite-runtime " * older + require(package, INSTALL).__version__
        self._interpreter = require(f"{package}.interpreter", INSTALL).Interpreter
        self._outside: set[str] = set()

    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        return {"litert": self._version}, {}

    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        content = graph.read_bytes() if isinstance(graph, Path) else graph
        try:
            loaded = self._interpreter(model_content=content, num_threads=self.settings.threads)
            for one in loaded.get_input_details():
                signature = one["shape_signature"].tolist()
                dims = fixed_dims(one["name"], signature, self.settings.batch_size)
                if dims != tuple(one["shape"]):
                    loaded.resize_tensor_input(one["index"], dims)
            loaded.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise DensenasError(
                f"LiteRT cannot load the graph: {error}. Check that it is a whole .tflite file."
            ) from None
        if slow := outside_xnnpack(loaded) - self._outside:
            self._outside |= slow
            log.warning(
                "LiteRT runs these outside XNNPACK, and so slowly: %s.", ", ".join(sorted(slow))
            )
        return _LiteRTRunner(loaded) if for_timing else tried(_LiteRTRunner(loaded))


class _LiteRTRunner(Runner):
    def __init__(self, interpreter: Any) -> None:
        self._interpreter, inputs = interpreter, interpreter.get_input_details()
        self._input = inputs[0]["index"]
        self._outputs = [one["index"] for one in interpreter.get_output_details()]
        self.feeds = {n["name"]: timing_input(tuple(n["shape"]), n["dtype"]) for n in inputs}
        for one in inputs:
            interpreter.set_tensor(one["index"], self.feeds[one["name"]])
        # The interpreter may use an input's memory again, so each call brings its input, as in use.
        self._values = interpreter.get_tensor(self._input)

    def time_ms(self) -> float:
        start = time.perf_counter()
        self._interpreter.set_tensor(self._input, self._values)
        self._interpreter.invoke()
        return (time.perf_counter() - start) * 1e3

    def outputs(self, images: Floats) -> list[Floats]:
        """Floats come and go with their channels first, and the graph has them last."""
        values = images if images.dtype == np.uint8 else images.transpose(0, 2, 3, 1)
        self._interpreter.set_tensor(self._input, values)
        self._interpreter.invoke()
        found = map(self._interpreter.get_tensor, self._outputs)
        return [each.transpose(0, 3, 1, 2) if each.ndim == 4 else each for each in found]
