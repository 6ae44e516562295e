"""The interface of a backend. It owns its files and its INT8 form, and opens its runtime."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar, Self

from densenas.core.cards import Card
from densenas.core.errors import DensenasError, log
from densenas.core.graphs.quantization import Int8Form, Quantization, float_layers
from densenas.core.graphs.weights import PixelInput, timing_weights
from densenas.core.ops.layers import Segment
from densenas.core.sources.model_header import Preprocessing, plain_preprocessing
from densenas.latency.backends.formats import GraphFormat, Onnx
from densenas.latency.backends.monitor import Monitor
from densenas.latency.conditions import BackendName, BackendSettings, Conditions
from densenas.latency.hosts import current_host
from densenas.latency.hosts.base import Host
from densenas.latency.timing.frames import FramePath
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner


class Backend:
    name: ClassVar[BackendName]
    # The module to import, which says whether it is installed, and its `Runtime`, by name.
    LIBRARY: ClassVar[str]
    RUNTIME: ClassVar[str]
    DEVICES: ClassVar[tuple[str, ...]] = ("CPU", "GPU")
    FORMAT: ClassVar[GraphFormat] = Onnx()
    RUNS_FILES: ClassVar[bool] = True
    # Of the files that it builds from those graphs for one device, if it does.
    ENGINE_SUFFIX: ClassVar[str | None] = None
    ENGINE_COMMAND: ClassVar[str | None] = None
    # Its forms of INT8 on each kind of device, the default first.
    INT8_FORMS: ClassVar[dict[str, tuple[Int8Form, ...]]] = {}
    HAS_EXACT_SUMS: ClassVar[bool] = False
    # Whether a node that its profiler gives no name of ours runs next to its own layer.
    PROFILES_IN_ORDER: ClassVar[bool] = True

    def __init__(self, settings: BackendSettings, exact_sums: bool = False) -> None:
        self.host = host = current_host()
        self._check(settings)
        self.settings, self.machine = settings, host.machine
        modules = [self.LIBRARY, *["cv2"] * bool(settings.frame_size)]
        self.runtime = host.open(self.RUNTIME, modules, settings.for_runtime(exact_sums))
        self._facts = facts = self.runtime.facts()
        self.card: Card | None = facts["card"]
        self.int8_form = self.int8_form_for(settings)
        self.monitor = Monitor(self.runtime.sense, bool(self.machine.board) or not self.card)
        self.reported: list[str] = []  # By the processes of other cards.

    def _check(self, settings: BackendSettings) -> None:
        if ("CPU" if settings.gpu is None else "GPU") not in self.DEVICES:
            fix = "Add --gpu 0" if settings.gpu is None else "Remove --gpu"
            raise DensenasError(f"The {self.name} backend runs on the {self.DEVICES[0]}. {fix}.")
        needs_gpu = settings.precision in ("tf32", "fp16") or settings.cuda_graphs
        if needs_gpu and settings.gpu is None:
            asked = "--cuda-graphs" if settings.cuda_graphs else f"--precision {settings.precision}"
            raise DensenasError(f"{asked} needs a GPU. Add --gpu 0, or leave it out.")
        if not self.runs_on(self.host) or (settings.frame_size and not self.RUNS_FILES):
            raise DensenasError(
                f"The {self.name} backend takes no --host, --python or --frame-size. "
                "Choose another."
            )
        self.int8_form_for(settings)

    @classmethod
    def runs_on(cls, host: Host) -> bool:
        """Only files can be sent."""
        return cls.RUNS_FILES or host.IS_THIS_PROCESS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for warning in self.warnings if error[0] is None else ():
                log.warning("These times may be off: %s.", warning)
        finally:
            self.runtime.close()

    @classmethod
    def int8_form_for(cls, settings: BackendSettings) -> Int8Form | None:
        """The one asked for, if it is this backend's, or else one that is right on any CPU."""
        if settings.precision != "int8":
            return None
        if not (forms := cls.INT8_FORMS.get("CPU" if settings.gpu is None else "GPU")):
            raise DensenasError(
                "INT8 needs another --backend on this device. See `densenas doctor`."
            )
        return settings.int8_form if settings.int8_form in forms else forms[0]

    @classmethod
    def suffixes(cls) -> list[str]:
        """Of the files that it runs."""
        return [*filter(None, (cls.FORMAT.suffix, cls.ENGINE_SUFFIX))] * cls.RUNS_FILES

    @property
    def conditions(self) -> Conditions:
        card, settings, facts = self.card, self.settings, self._facts
        options = {**facts["options"], **({"int8_form": self.int8_form} if self.int8_form else {})}
        return Conditions(
            device=self.machine.device_name(card),
            system=facts["system"],
            on_gpu=card is not None,
            backend=self.name,
            versions={**facts["versions"], **({"driver": card.driver} if card else {})},
            batch_size=settings.batch_size,
            precision=settings.precision,
            threads=settings.threads,
            frame_size=settings.frame_size,
            fps=settings.fps,
            options={**options, **({"cuda_graphs": settings.cuda_graphs} if card else {})},
        )

    @property
    def period_s(self) -> float:
        """From the start of one call to that of the next. At 0, they run back to back."""
        return 1 / self.settings.fps if self.settings.fps else 0.0

    def _graph(self, segment: Segment, in_floats: bool, pixels: PixelInput | None) -> bytes:
        form = None if in_floats else self.int8_form
        int8 = form and Quantization(form, floats=float_layers(segment.layers, form))
        half, batch_size = self.settings.precision == "fp16", self.settings.batch_size
        return self.FORMAT.write(
            segment, timing_weights, batch_size, half=half, int8=int8, pixels=pixels
        )

    def _load(self, segment: Segment, in_floats: bool, pixels: PixelInput | None) -> Runner:
        return self.runtime.load(self._graph(segment, in_floats, pixels), True)

    def load(self, segment: Segment, in_floats: bool = False) -> Runner:
        """With random weights. `in_floats` leaves out INT8's rounding."""
        return self._load(segment, in_floats, None)

    def load_budgeted(self, network: Segment, how: Preprocessing | None = None) -> Runner:
        """All that a budget covers: the network, and with a `frame_size` the way to it."""
        if self.settings.frame_size is None:
            return self.load(network)
        how = how or plain_preprocessing(network.input)
        runner = self._load(network, False, PixelInput(how.frame_channels, how.mean, how.std))
        return self.from_frames(runner, how, self.settings.frame_size, takes_pixels=True)

    def from_frames(
        self, network: Runner, how: Preprocessing, frame_size: tuple[int, int], takes_pixels: bool
    ) -> Runner:
        path = FramePath(
            (*frame_size, how.frame_channels),
            how.input_size,
            how.interpolation,
            how.box_in(*frame_size),
            *(() if takes_pixels else (how.mean, how.std)),
        )
        return self.runtime.load_frames(network, vars(path))

    def load_each(self, loads: Iterable[Callable[[], Runner]]) -> list[Runner]:
        return [load() for load in loads]

    def _within_reach(self, graph: bytes | Path) -> bytes | Path:
        if isinstance(graph, Path) and not self.host.IS_THIS_PROCESS:
            return self.FORMAT.read(graph)
        return graph

    def load_graph(self, graph: bytes | Path) -> Runner:
        return self.runtime.load(self._within_reach(graph), False)

    def profile_graph(self, graph: bytes | Path, frames: int) -> list[NodeTime]:
        return self.runtime.profile(self._within_reach(graph), frames, self.period_s)

    def profile_network(self, network: Segment, frames: int) -> list[NodeTime]:
        """A node's name begins with the number of its layer."""
        return self.profile_graph(self._graph(network, False, None), frames)

    def load_exported(self, graph: bytes, segment: Segment) -> Runner:
        """What is timed for a network that is exported as that graph."""
        return self.load_graph(graph)

    @property
    def warnings(self) -> list[str]:
        """Why the times taken so far may be off."""
        return [*self.monitor.warnings, *self.runtime.warnings(), *self.reported]

    def now_s(self) -> float:
        """The clock that time budgets run on."""
        return time.perf_counter()
