"""Watching a device while it is timed: clocks, power, temperature and other processes."""

import time
from collections.abc import Callable
from statistics import median

from densenas.core.errors import log
from densenas.latency.timing.board import HEAT
from densenas.latency.timing.gpu.sensors import Reading

_INTERVAL_S = 0.25
_MAX_THROTTLED_SHARE = 0.1
_COOLER_BY_C, _LONGEST_PAUSE_S, _ALL_PAUSES_S = 8.0, 60.0, 600.0


class Monitor:
    """The timer asks for a sample between rounds, so none is taken while engines are built."""

    def __init__(self, sense: Callable[[], Reading | None], is_board: bool = False) -> None:
        self._sense, self._sampled_s, self._is_board = sense, -_INTERVAL_S, is_board
        self.paused_s = 0.0
        # Counted, not matched by number: a container sees the host's process numbers. They are
        # counted for each sample, since training may take the card while a backend is open.
        self.idle_processes: Callable[[], int] = lambda: 0
        self.samples: list[Reading] = []

    def sample(self) -> None:
        if time.monotonic() - self._sampled_s >= _INTERVAL_S:
            if reading := self._sense():
                others = max(0, reading.processes - 1 - self.idle_processes())
                self.samples.append(reading._replace(processes=others))
                if self._is_board and HEAT in reading.throttles:
                    self._let_cool(reading.values.get("temperature_c", 0) - _COOLER_BY_C)
            self._sampled_s = time.monotonic()

    def _let_cool(self, wanted_c: float) -> None:
        """A board without a fan heats up in a long measurement, and then halves its clock."""
        if not self.paused_s:
            log.info("The device is slowing itself because of heat, so it is given time to cool.")
        end_s = min(self.paused_s + _LONGEST_PAUSE_S, _ALL_PAUSES_S)
        while self.paused_s < end_s:
            time.sleep(1)
            self.paused_s += 1
            now = self._sense() or Reading({}, [], 0)
            if HEAT not in now.throttles and now.values.get("temperature_c", wanted_c) <= wanted_c:
                return

    @property
    def readings(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for name in dict.fromkeys(name for sample in self.samples for name in sample.values):
            values = [float(s.values[name]) for s in self.samples if name in s.values]
            found |= {
                f"min_{name}": min(values),
                f"median_{name}": median(values),
                f"max_{name}": max(values),
            }
        return found

    @property
    def warnings(self) -> list[str]:
        shared = any(sample.processes for sample in self.samples)
        found = ["another process was using the card"] if shared else []
        throttled = [sample.throttles for sample in self.samples if sample.throttles]
        if len(throttled) > _MAX_THROTTLED_SHARE * len(self.samples):
            causes = ", ".join(sorted(set().union(*throttled)))
            found.append(f"the {'device' if self._is_board else 'card'} throttled ({causes})")
        return found
