"""A host that is reached through an agent, with stand-ins for its runtimes and runners."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, InstanceOf
from typing_extensions import TypedDict

from densenas.core.cards import Card
from densenas.core.errors import DensenasError, UnavailableError
from densenas.core.graphs.weights import Floats
from densenas.latency.hosts.base import Host
from densenas.latency.hosts.link import Link, LinkError
from densenas.latency.hosts.ssh import agent_command
from densenas.latency.timing.gpu.sensors import Reading
from densenas.latency.timing.gpu.streams import release_training_memory
from densenas.latency.timing.install_advice import install_advice
from densenas.latency.timing.machine import Machine
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner
from densenas.latency.timing.runtime import Burst, Runtime, RuntimeSettings

_NUMBERS = count()
_GROUP_BYTES = 160 * 2**20
# A device times for this many round trips before it reports.
_VISIT_TRIPS, _LONGEST_VISIT_S = 8, 1.0
_Ms = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Burst = tuple[_Ms, Annotated[list[_Ms], Field(min_length=1)], _Ms, _Ms, _Ms]


class _Facts(TypedDict):
    card: Card | None
    system: dict[str, str]
    versions: dict[str, str]
    options: dict[str, bool | int | str]


class _Held(NamedTuple):
    """An object in the agent."""

    link: Link
    number: int

    def ask(self, kind: Any, method: str, *arguments: object) -> Any:
        return self.link.ask(kind, "call", self.number, method, arguments, None)


class RemoteRunner(Runner):
    def __init__(self, link: Link) -> None:
        self.held = _Held(link, next(_NUMBERS))

    def __del__(self) -> None:
        self.held.link.dropped.append(self.held.number)

    def time_ms(self) -> float:
        return float(self.held.ask(_Ms, "time_ms"))

    def further_inputs(self) -> list[str]:
        return list(self.held.ask(list[str], "further_inputs"))

    def outputs(self, images: Floats) -> list[Floats]:
        return self.infer_batches(images, len(images))

    def infer_batches(self, images: Floats, batch_size: int) -> list[Floats]:
        kind = list[InstanceOf[np.ndarray]]
        found: list[Floats] = self.held.ask(kind, "infer_batches", images, batch_size)
        if {(each.dtype.kind, each.shape[:1]) for each in found} != {("f", images.shape[:1])}:
            raise DensenasError(f"The answer from {self.held.link.name} is not one for each image.")
        return found


def _named(runner: Runner) -> dict[str, int]:
    assert isinstance(runner, RemoteRunner)
    return {"$held": runner.held.number}


class RemoteRuntime(Runtime):
    """Every method is that of the agent's runtime. Whole rounds run there."""

    def __init__(self, link: Link, runtime: str, settings: RuntimeSettings) -> None:
        self.settings, self._held = settings, _Held(link, next(_NUMBERS))
        self._readings: list[Reading | None] = []
        link.ask(None, "open", self._held.number, runtime, asdict(settings))

    def close(self) -> None:
        with suppress(DensenasError):  # A device that is gone has nothing left to close.
            self._held.ask(None, "close")
        self._held.link.dropped.append(self._held.number)

    def facts(self) -> dict[str, Any]:
        return dict(self._held.ask(_Facts, "facts"))

    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        return (facts := self.facts())["versions"], facts["options"]

    def _runner(self, wait: bool, method: str, *arguments: object) -> Runner:
        link, number = self._held
        runner = RemoteRunner(link)
        request = "call", number, method, arguments, runner.held.number
        if wait:
            link.ask(None, *request)
        else:
            link.tell(*request)
        return runner

    def _make_room(self) -> None:
        """The agent may be building on the card that this process has trained on."""
        if self.settings.gpu is not None:
            release_training_memory()

    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        self._make_room()
        return self._runner(not for_timing, "load", graph, for_timing)

    def build_engine(self, graph: bytes, batch_range: tuple[int, int] | None) -> bytes:
        self._make_room()
        return bytes(self._held.ask(bytes, "build_engine", graph, batch_range))

    def load_engine(self, engine: bytes) -> Runner:
        return self._runner(True, "load_engine", engine)

    def load_frames(self, network: Runner, path: dict[str, Any]) -> Runner:
        return self._runner(True, "load_frames", _named(network), path)

    def load_decoding(self, file: bytes) -> Runner:
        return self._runner(True, "load_decoding", file)

    def sense(self) -> Reading | None:
        """One reading comes with each answer to `run_rounds`, which saves a round trip."""
        found: Reading | None = (
            self._readings.pop() if self._readings else self._held.ask(Reading | None, "sense")
        )
        return found

    def warnings(self) -> list[str]:
        return list(self._held.ask(list[str], "warnings"))

    def warm(self, runners: Sequence[Runner]) -> None:
        self._held.ask(None, "warm", [*map(_named, runners)])

    def run_rounds(
        self, gauge: Runner, runners: Sequence[Runner], number: int, at_least_s: float
    ) -> list[list[Burst]]:
        arguments = _named(gauge), [*map(_named, runners)], number, at_least_s
        kind = tuple[Annotated[list[list[_Burst]], Field(min_length=1)], Reading | None]
        rounds, reading = self._held.ask(kind, "run_and_sense", *arguments)
        if any(len(bursts) != len(runners) for bursts in rounds):
            raise DensenasError(f"The answer from {self._held.link.name} lacks some timings.")
        self._readings = [reading]
        return [[Burst(*burst) for burst in bursts] for bursts in rounds]

    def run_paced(
        self, runners: Sequence[Runner], frames: Sequence[int], number: int, period_s: float
    ) -> list[list[float]]:
        arguments = [*map(_named, runners)], [*frames], number, period_s
        times_ms: list[list[float]] = self._held.ask(list[list[_Ms]], "run_paced", *arguments)
        if [*map(len, times_ms)] != [*frames]:
            raise DensenasError(f"The answer from {self._held.link.name} lacks some timings.")
        return times_ms

    def _nodes(self, method: str, *arguments: object) -> list[NodeTime]:
        self._make_room()
        return [
            NodeTime(*n) for n in self._held.ask(list[tuple[str, str, _Ms]], method, *arguments)
        ]

    def profile(self, graph: bytes | Path, frames: int, period_s: float) -> list[NodeTime]:
        return self._nodes("profile", graph, frames, period_s)

    def profile_engine(self, engine: bytes, frames: int, period_s: float) -> list[NodeTime]:
        return self._nodes("profile_engine", engine, frames, period_s)


class RemoteHost(Host):
    IS_THIS_PROCESS = False

    def __init__(self, host: str | None, python: str | None) -> None:
        self.name, self.address = host or str(python), (host, python)
        self._command = agent_command(host, python)
        self._link: Link | None = None
        self._trips_s: list[float] = []

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _ask(self, kind: Any, *request: Any) -> Any:
        """The link may have dropped while a network trained, so one that is dead is made anew."""
        if self._link:
            with suppress(LinkError):
                began_s, found = time.perf_counter(), self._link.ask(kind, *request)
                self._trips_s.append(time.perf_counter() - began_s)
                return found
        self._link = Link(self._command, self.name)
        return self._link.ask(kind, *request)

    @property
    def machine(self) -> Machine:
        found: Machine = self._ask(Machine, "machine")
        return found

    @property
    def group_bytes(self) -> int:
        return min(_GROUP_BYTES, (self.machine.memory_bytes or 2**40) // 3)

    @property
    def visit_s(self) -> float:
        return min(_VISIT_TRIPS * min(self._trips_s, default=0), _LONGEST_VISIT_S)

    def has(self, module: str) -> bool:
        return bool(self._ask(tuple[bool], "installed", [module])[0])

    def open(self, runtime: str, modules: Sequence[str], settings: RuntimeSettings) -> Runtime:
        needed = ["numpy", *modules, *["pycuda"] * (settings.gpu is not None)]
        found = zip(needed, self._ask(list[bool], "installed", needed), strict=False)
        if missing := [name.partition("|")[0] for name, installed in found if not installed]:
            machine = self.machine
            advice = install_advice(missing, machine, machine.card(settings.gpu))
            raise UnavailableError(f"{self.name} lacks {' and '.join(missing)}. {advice}")
        if self.address[0]:
            settings = replace(settings, cache_folder="~/.cache/densenas")
        assert self._link is not None
        return RemoteRuntime(self._link, runtime, settings)
