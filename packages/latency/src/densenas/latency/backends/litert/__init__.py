"""LiteRT, formerly TensorFlow Lite, on the CPU with XNNPACK."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from scipy.optimize import isotonic_regression

from densenas.latency.backends.base import Backend
from densenas.latency.backends.litert.tflite import Tflite
from densenas.latency.backends.litert.tflite.editing import beginnings
from densenas.latency.timing.nodes import NodeTime

_FRAMES_IN_TURN = 3


class LiteRTBackend(Backend):
    name = "litert"
    LIBRARY = "ai_edge_litert|tflite_runtime"
    RUNTIME = f"{__name__}.runtime:LiteRTRuntime"
    DEVICES = ("CPU",)
    FORMAT = Tflite()
    INT8_FORMS: ClassVar = {"CPU": ("asymmetric",)}
    HAS_EXACT_SUMS = True

    def profile_graph(self, graph: bytes | Path, frames: int) -> list[NodeTime]:
        """Its Python interpreter has no profiler, so ever longer beginnings are timed."""
        parts = [*beginnings(graph.read_bytes() if isinstance(graph, Path) else graph)]
        runners = [self.runtime.load(part.graph, True) for part in parts]
        self.runtime.warm(runners)
        rounds = [
            self.runtime.run_paced(runners, [_FRAMES_IN_TURN] * len(runners), number, self.period_s)
            for number in range(-(-frames // _FRAMES_IN_TURN))
        ]
        # Within a round, the machine is as slow for one as for another.
        times_ms = np.quantile(rounds, 0.5 if self.period_s else 0, axis=2)
        shares = np.median(times_ms / times_ms.sum(1, keepdims=True), axis=0)
        totals_ms = isotonic_regression(shares).x * np.median(times_ms.sum(1))
        added_ms = np.diff(totals_ms, prepend=0).tolist()
        return [NodeTime(part.name, part.ops, ms) for part, ms in zip(parts, added_ms, strict=True)]
