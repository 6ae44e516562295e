"""The interface of a backend."""

import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar, Self

from densenas.core.errors import DensenasError
from densenas.core.layers import Segment
from densenas.core.onnx_graph import Floats, build_graph, timing_weights
from densenas.core.progress import log
from densenas.latency.conditions import BackendName, BackendSettings, Conditions
from densenas.latency.gpu.cards import Card, check_precision, find_card
from densenas.latency.gpu.monitor import Monitor
from densenas.latency.gpu.streams import Stream


class Runner(ABC):
    """A loaded graph with an input in place. Dropping it frees what it holds."""

    @abstractmethod
    def time_ms(self) -> float:
        """Run once and say how long it took, without transfers to or from a GPU."""

    @abstractmethod
    def infer(self, images: Floats) -> Floats:
        """The first output for one batch."""


class Backend(ABC):
    name: ClassVar[BackendName]
    stream: Stream | None = None

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.resources = ExitStack()
        self.card: Card | None = None
        if settings.gpu is not None:
            self.card = find_card(settings.gpu)
            check_precision(self.card, settings.precision)
        elif settings.precision != "fp32" or settings.cuda_graphs:
            asked = "--cuda-graphs" if settings.cuda_graphs else f"--precision {settings.precision}"
            raise DensenasError(f"{asked} needs a GPU. Add --gpu 0, or leave it out.")
        self.monitor = Monitor(self.card)
        self.reported: list[str] = []  # By the processes of other cards.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.resources.close()
        self.monitor.close()
        if error[0] is None:
            for warning in self.warnings:
                log.warning("These times may be off: %s.", warning)

    @property
    @abstractmethod
    def conditions(self) -> Conditions: ...

    @abstractmethod
    def load_onnx(self, model: bytes | Path) -> Runner: ...

    def load(self, segment: Segment) -> Runner:
        return self.load_onnx(self.timing_graph(segment))

    def timing_graph(self, segment: Segment) -> bytes:
        half = self.settings.precision == "fp16"
        graph = build_graph(segment, timing_weights, self.settings.batch_size, half=half)
        content: bytes = graph.SerializeToString()
        return content

    @property
    def warnings(self) -> list[str]:
        """Why the times taken so far may be off."""
        return [*self.monitor.warnings, *self.reported]

    @property
    def launch_ms(self) -> float:
        """How long the host took to queue the last timed call on a card."""
        return self.stream.launch_ms if self.stream else 0.0

    def now_s(self) -> float:
        """The clock that time budgets run on."""
        return time.perf_counter()

    def describe(
        self, versions: Mapping[str, str], options: Mapping[str, bool | int | str]
    ) -> Conditions:
        card, settings = self.card, self.settings
        return Conditions(
            device=card.name if card else cpu_name(),
            on_gpu=card is not None,
            backend=self.name,
            versions={**versions, **({"driver": card.driver} if card else {})},
            batch_size=settings.batch_size,
            precision=settings.precision,
            threads=settings.threads,
            options={**options, **({"cuda_graphs": settings.cuda_graphs} if card else {})},
        )


def cpu_name(info: Path = Path("/proc/cpuinfo")) -> str:
    lines = info.read_text().splitlines() if info.exists() else []
    pairs = (line.partition(":") for line in reversed(lines))
    first = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    name = first.get("model name") or first.get("CPU part")
    if name and "cpu family" in first:
        # A virtual machine may give every generation one name, such as "AMD EPYC".
        return f"{name} (family {first['cpu family']}, model {first['model']})"
    return name or platform.processor() or platform.machine()
