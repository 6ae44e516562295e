"""The interface of a runtime: it loads graphs, and times them in rounds."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from densenas.core.cards import check_precision, find_card
from densenas.core.errors import DensenasError
from densenas.core.resize import opencv
from densenas.latency.timing.board import read_board
from densenas.latency.timing.frames import DecodingRunner, FramePath, FrameRunner
from densenas.latency.timing.gpu.sensors import CardSensors, Reading
from densenas.latency.timing.gpu.streams import Stream
from densenas.latency.timing.machine import board_name, system_settings
from densenas.latency.timing.nodes import NodeTime, medians
from densenas.latency.timing.runner import Runner

BURST_MS = 4.0
_MAX_BURST_CALLS, _GAUGE_CALLS = 16, 4


@dataclass(frozen=True)
class RuntimeSettings:
    """Those of `BackendSettings` that a runtime needs, and the folder for its cache."""

    gpu: int | None
    batch_size: int
    precision: str
    threads: int
    cuda_graphs: bool
    workspace_mb: int
    optimization_level: int
    layout: Any
    # Whether INT8 must give the right answers on any CPU, however slowly.
    exact_sums: bool
    cache_folder: str


class Burst(NamedTuple):
    """One runner's turn in a round, with the gauge's time on either side of it.

    `launch_ms` is how long the host took to queue the last call on a card.
    """

    first_ms: float
    calls_ms: list[float]
    launch_ms: float
    gauge_before_ms: float
    gauge_after_ms: float


class Runtime(ABC):
    stream: Stream | None = None

    def __init__(self, settings: RuntimeSettings) -> None:
        self.settings, self.resources = settings, ExitStack()
        self.card = None if settings.gpu is None else find_card(settings.gpu)
        if self.card:
            check_precision(self.card, settings.precision)
        self._sensors, self._on_board = CardSensors(self.card), bool(board_name())
        self.resources.callback(self._sensors.close)

    def close(self) -> None:
        self.resources.close()

    @abstractmethod
    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        """The libraries' versions, and every option of its own that affects time."""

    def facts(self) -> dict[str, Any]:
        versions, options = self.describe()
        return {
            "card": self.card,
            "system": system_settings() if self._on_board or not self.card else {},
            "versions": versions,
            "options": options,
        }

    @abstractmethod
    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        """A graph that is `for_timing` has random weights, and will be asked for again."""

    def build_engine(self, graph: bytes, batch_range: tuple[int, int] | None) -> bytes:
        raise DensenasError("This backend builds no engines.")

    def load_engine(self, engine: bytes) -> Runner:
        raise DensenasError("This backend runs no engines.")

    def load_frames(self, network: Runner, path: dict[str, Any]) -> Runner:
        """The whole way from frames to that network's answers. `path` is a `FramePath`."""
        if path["interpolation"].startswith("opencv"):
            cv2 = opencv()
            self.resources.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(self.settings.threads)
        return FrameRunner(network, FramePath(**path), self.settings.batch_size)

    def load_decoding(self, file: bytes) -> Runner:
        return DecodingRunner(file)

    def sense(self) -> Reading | None:
        return read_board() if self._on_board or not self.card else self._sensors.read()

    def warnings(self) -> list[str]:
        """Why the times taken so far may be off."""
        return []

    def warm(self, runners: Sequence[Runner]) -> None:
        """The first calls allocate memory, choose kernels and capture CUDA graphs."""
        for runner in runners:
            for _ in range(4 if self.card else 1):
                runner.time_ms()

    def run_rounds(
        self, gauge: Runner, runners: Sequence[Runner], number: int, at_least_s: float
    ) -> list[list[Burst]]:
        """Round `number`, and those after it until that time has passed."""
        end_s, rounds = time.perf_counter() + at_least_s, [self._round(gauge, runners, number)]
        while time.perf_counter() < end_s:
            rounds.append(self._round(gauge, runners, number + len(rounds)))
        return rounds

    def run_paced(
        self, runners: Sequence[Runner], frames: Sequence[int], number: int, period_s: float
    ) -> list[list[float]]:
        """Round `number`, in which each runner is called for so many frames, one in each period."""
        times_ms: list[list[float]] = [[] for _ in runners]
        for index in np.random.default_rng(number).permutation(len(runners)).tolist():
            runner, began_s = runners[index], time.perf_counter()
            runner.time_ms()  # A program's last call was to the same network.
            for _ in range(frames[index]):
                self.pause(max(0.0, began_s + period_s - time.perf_counter()))
                began_s = time.perf_counter()
                times_ms[index].append(runner.time_ms())
        return times_ms

    def pause(self, seconds: float) -> None:
        if seconds:
            time.sleep(seconds)

    def profile(self, graph: bytes | Path, frames: int, period_s: float) -> list[NodeTime]:
        """What the runtime's own profiler says of each node, in running order."""
        raise DensenasError("This backend cannot say where a network's time goes.")

    def profile_engine(self, engine: bytes, frames: int, period_s: float) -> list[NodeTime]:
        raise DensenasError("This backend runs no engines.")

    def _profiled(
        self, runner: Runner, read: Callable[[], list[NodeTime]], frames: int, period_s: float
    ) -> list[NodeTime]:
        """For a profiler from which the last call can be `read`."""
        self.warm([runner])
        calls = []
        for _ in range(frames):
            self.run_paced([runner], [1], 0, period_s)
            calls.append(read())
        return medians(calls)

    def run_and_sense(self, *rounds: Any) -> tuple[list[list[Burst]], Reading | None]:
        return self.run_rounds(*rounds), self.sense()

    def _round(self, gauge: Runner, runners: Sequence[Runner], number: int) -> list[Burst]:
        def read_gauge() -> float:
            return min(gauge.time_ms() for _ in range(_GAUGE_CALLS))

        bursts, before_ms = {}, read_gauge()
        # A new order each round, so that nothing always follows the same neighbour.
        for index in np.random.default_rng(number).permutation(len(runners)).tolist():
            # The first call refills the caches, and the second often still feels that.
            first_ms, calls_ms = runners[index].time_ms(), [runners[index].time_ms()]
            while len(calls_ms) < _MAX_BURST_CALLS and sum(calls_ms) < BURST_MS:
                calls_ms.append(runners[index].time_ms())
            launch_ms, after_ms = self.stream.launch_ms if self.stream else 0.0, read_gauge()
            bursts[index] = Burst(first_ms, calls_ms, launch_ms, before_ms, after_ms)
            before_ms = after_ms
        return [bursts[index] for index in range(len(runners))]
