"""Which backends work on this machine, found by running a small graph on each."""

from importlib.util import find_spec

import numpy as np

from densenas.core.errors import DensenasError, UnavailableError
from densenas.core.files import Record
from densenas.core.layers import place
from densenas.core.primitives import Shape
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.conditions import BackendSettings, Conditions
from densenas.latency.gpu.cards import list_cards
from densenas.latency.inputs import timing_input

_PROBE = place("mbconv_k3_t3", Shape(16, 8, 8), 16)


class BackendCheck(Record):
    """`problem` names the cause and the fix when the backend does not work."""

    backend: str
    gpu: int | None
    works: bool
    problem: str | None = None
    conditions: Conditions | None = None


def check_backends() -> list[BackendCheck]:
    """Try every backend on the CPU, and on one card of each model.

    Returns:
        For each, whether it works, and otherwise the cause and the fix.
    """
    cards = {card.name: card.index for card in reversed(list_cards())}
    return [
        _check(name, gpu)
        for gpu in (None, *sorted(cards.values() or [0]))
        for name in BACKENDS
        if gpu is not None or name != "tensorrt"
    ]


def _check(name: str, gpu: int | None) -> BackendCheck:
    try:
        with open_backend(BackendSettings().replace(backend=name, gpu=gpu)) as backend:
            runner = backend.load(_PROBE)
            runner.time_ms()
            if not np.isfinite(runner.infer(timing_input((1, *_PROBE.input)))).all():
                raise DensenasError("It gives values that are not finite. Install it again.")
            return BackendCheck(backend=name, gpu=gpu, works=True, conditions=backend.conditions)
    except Exception as error:  # A broken install fails in any way, and that is the finding.
        problem = str(error)
        if find_spec(name) is None and not isinstance(error, UnavailableError):
            problem += f" {name} is not installed either: run `pip install '.[gpu]'`."
        return BackendCheck(backend=name, gpu=gpu, works=False, problem=problem)
