"""OpenVINO, on the CPU."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

from densenas.core.ops.layers import Layer, Segment
from densenas.latency.backends.base import Backend
from densenas.latency.timing.runner import Runner

_MOST_COMPILERS = 4


class OpenVinoBackend(Backend):
    name = "openvino"
    LIBRARY = "openvino"
    RUNTIME = f"{__name__}.runtime:OpenVinoRuntime"
    DEVICES = ("CPU",)
    INT8_FORMS: ClassVar = {"CPU": ("fused-7-bit", "fused")}

    def load(self, segment: Segment, in_floats: bool = False) -> Runner:
        """A map is pooled, not returned: transposing it can take ten times as long as an op.

        Framed ops and empty frames both pay for the pooling, so it cancels.
        """
        if segment.output.height * segment.output.width > 1:
            pool = Layer("pool", segment.output.channels, segment.output.channels)
            segment = Segment(segment.input, (*segment.layers, pool))
        return super().load(segment, in_floats)

    def load_each(self, loads: Iterable[Callable[[], Runner]]) -> list[Runner]:
        """Compiling takes about as long as timing, and uses one core. It ends before any timing."""
        with ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1)) as pool:
            return list(pool.map(lambda load: load(), loads))
