"""The interface of a backend."""

import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar, Self

from densenas.core.errors import DensenasError
from densenas.core.layers import Segment
from densenas.core.onnx_graph import Floats, build_graph, timing_weights
from densenas.core.progress import log
from densenas.core.quantization import Int8Form, Quantization
from densenas.latency.conditions import BackendName, BackendSettings, Conditions
from densenas.latency.gpu.cards import Card, check_precision, find_card
from densenas.latency.gpu.monitor import Monitor
from densenas.latency.gpu.streams import Stream

_CPU_INFO = Path("/proc/cpuinfo")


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
        self.settings, self.int8_form = settings, int8_form_for(settings, self.name)
        self.resources = ExitStack()
        self.card: Card | None = None
        if settings.gpu is not None:
            self.card = find_card(settings.gpu)
            check_precision(self.card, settings.precision)
        elif settings.precision in ("tf32", "fp16") or settings.cuda_graphs:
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

    def load_each(self, loads: Iterable[Callable[[], Runner]]) -> Iterable[Runner]:
        return (load() for load in loads)

    def timing_graph(self, segment: Segment) -> bytes:
        half = self.settings.precision == "fp16"
        int8 = Quantization(self.int8_form) if self.int8_form else None
        graph = build_graph(segment, timing_weights, self.settings.batch_size, half=half, int8=int8)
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
        options = {**options, **({"int8_form": self.int8_form} if self.int8_form else {})}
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


def int8_form_for(
    settings: BackendSettings, name: BackendName | None, info: Path = _CPU_INFO
) -> Int8Form | None:
    """The one that this backend runs fastest here. None for another precision."""
    if settings.precision != "int8":
        return None
    if name == "tensorrt" or (name is None and settings.gpu is not None):
        return "signed"
    if name == "torch" or settings.gpu is not None:
        raise DensenasError(
            "INT8 needs --backend tensorrt on a GPU, and onnxruntime or openvino on a CPU."
        )
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    overflows = x86 and not (info.exists() and "vnni" in info.read_text())
    if name == "openvino":
        return "fused-7-bit" if overflows else "fused"
    return "unsigned-7-bit" if overflows else "unsigned"


def cpu_name(info: Path = _CPU_INFO) -> str:
    lines = info.read_text().splitlines() if info.exists() else []
    pairs = (line.partition(":") for line in reversed(lines))
    first = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    name = first.get("model name") or first.get("CPU part")
    if name and "cpu family" in first:
        # A virtual machine may give every generation one name, such as "AMD EPYC".
        return f"{name} (family {first['cpu family']}, model {first['model']})"
    return name or platform.processor() or platform.machine()
