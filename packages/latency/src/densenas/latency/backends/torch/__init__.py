"""Eager torch. It runs modules, and no files."""

from typing import TYPE_CHECKING, cast

from densenas.core.errors import UnavailableError
from densenas.core.ops.layers import Segment
from densenas.core.sources.model_header import Preprocessing
from densenas.latency.backends.base import Backend
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner

if TYPE_CHECKING:
    from densenas.latency.backends.torch.runtime import TorchRuntime


class TorchBackend(Backend):
    name = "torch"
    LIBRARY = "torch"
    RUNTIME = f"{__name__}.runtime:TorchRuntime"
    RUNS_FILES = False

    def load(self, segment: Segment, in_floats: bool = False) -> Runner:
        return cast("TorchRuntime", self.runtime).load_layers(segment)

    def profile_network(self, network: Segment, frames: int) -> list[NodeTime]:
        return cast("TorchRuntime", self.runtime).profile_layers(network, frames, self.period_s)

    def from_frames(
        self, network: Runner, how: Preprocessing, frame_size: tuple[int, int], takes_pixels: bool
    ) -> Runner:
        raise UnavailableError("The torch backend runs no files.")

    def load_exported(self, graph: bytes, segment: Segment) -> Runner:
        return self.load(segment)
