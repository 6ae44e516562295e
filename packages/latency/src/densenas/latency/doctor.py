"""Which backends work on a device, and how quickly each runs one network."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from pydantic import Field

from densenas.core.errors import DensenasError, UnavailableError
from densenas.core.ops.layers import place
from densenas.core.ops.primitives import Shape
from densenas.core.sources.resolve import load_architecture
from densenas.core.storage.records import Record
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.conditions import BackendSettings, Conditions, Precision
from densenas.latency.hosts import current_host
from densenas.latency.hosts.link import LinkError
from densenas.latency.timer import Timer
from densenas.latency.timing.install_advice import install_advice
from densenas.latency.timing.runner import timing_input

_PROBE = place("mbconv_k3_t3", Shape(16, 8, 8), 16)
TIMED_NETWORK, TIMED_PX = "mobilenet-v2-0.5", 128
_TIMING_S = 0.4


class BackendCheck(Record):
    """`problem` names the cause and the fix when the backend does not work.

    `latency_ms` is that of one network, in each precision that the backend runs here.
    """

    backend: str
    gpu: int | None
    works: bool
    problem: str | None = None
    conditions: Conditions | None = None
    latency_ms: dict[str, float] = Field(default_factory=dict)


def check_backends() -> list[BackendCheck]:
    """Try every backend on the CPU, and on one card of each model."""
    host = current_host()
    cards = {card.name: card.index for card in reversed(host.machine.cards)}
    return [
        _check(name, gpu)
        for gpu in (None, *sorted(cards.values() or [0]))
        for name, kind in BACKENDS.items()
        if ("CPU" if gpu is None else "GPU") in kind.DEVICES and kind.runs_on(host)
    ]


def _times_ms(settings: BackendSettings) -> Iterator[tuple[str, float]]:
    network = load_architecture(TIMED_NETWORK, TIMED_PX).replace(classes=10).whole
    for precision in get_args(Precision):
        try:
            backend = open_backend(settings.replace(precision=precision))
        except LinkError:
            raise
        except DensenasError:
            continue  # The backend or the device lacks it.
        with backend:
            yield precision, Timer(backend).time_ms(network, _TIMING_S, at_least=1)


def _check(name: str, gpu: int | None) -> BackendCheck:
    try:
        with open_backend(BackendSettings().replace(backend=name, gpu=gpu)) as backend:
            runner = backend.load(_PROBE)
            runner.time_ms()
            if not np.isfinite(runner.infer(timing_input((1, *_PROBE.input)))).all():
                raise DensenasError("It gives values that are not finite. Install it again.")
            conditions = backend.conditions
        times_ms = dict(_times_ms(backend.settings))
        return BackendCheck(
            backend=name, gpu=gpu, works=True, conditions=conditions, latency_ms=times_ms
        )
    except LinkError:
        raise
    except Exception as error:  # A broken install fails in any way, and that is the finding.
        problem = str(error)
        host, library = current_host(), BACKENDS[name].LIBRARY
        if not (isinstance(error, UnavailableError) or host.has(library)):
            problem += f" {name} is not installed either."
            if gpu is None or host.machine.cards:  # What to install depends on the card.
                card = host.machine.card(gpu)
                problem += " " + install_advice([library.partition("|")[0]], host.machine, card)
        return BackendCheck(backend=name, gpu=gpu, works=False, problem=problem)
