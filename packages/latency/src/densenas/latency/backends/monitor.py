"""Watching a device while it is timed: clocks, power, temperature and other processes."""

import math
import time
from collections.abc import Callable
from statistics import median

from densenas.core.errors import log
from densenas.latency.timing.board import HEAT
from densenas.latency.timing.gpu.sensors import Reading

_INTERVAL_S = 0.25
_MAX_THROTTLED_SHARE = 0.1
_COOLER_BY_C, _LONGEST_PAUSE_S, _ALL_PAUSES_S = 8.0, 60.0, 600.0
# A desktop that is only being drawn stays below this.
_IDLE_PERCENT, _LOOKING_INTERVAL_S = 10.0, 20.0
# NVML's sample period is up to a second, and the first after we stop still holds our own work.
_OUR_LOAD_FADES_S = 2.2


class Monitor:
    """The timer asks for a sample between rounds, so none is taken while engines are built."""

    def __init__(self, sense: Callable[[], Reading | None], is_board: bool = False) -> None:
        self._sense, self._sampled_s, self._is_board = sense, -_INTERVAL_S, is_board
        self.paused_s = 0.0
        self._looked_for_others_s = -math.inf
        # In these, `busy_percent` is what other programs use.
        self.samples: list[Reading] = []

    def sample(self) -> None:
        if time.monotonic() - self._sampled_s >= _INTERVAL_S:
            if reading := self._sense():
                self.samples.append(reading._replace(busy_percent=self._others_percent(reading)))
                if self._is_board and HEAT in reading.throttles:
                    self._let_cool(reading.values.get("temperature_c", 0) - _COOLER_BY_C)
            self._sampled_s = time.monotonic()

    def _pause(self, seconds: float) -> Reading:
        time.sleep(seconds)
        self.paused_s += seconds
        return self._sense() or Reading({}, [])

    def _others_percent(self, reading: Reading) -> float:
        """Now and then we leave the card alone, and see whether it stays busy.

        Its list of processes says nothing: Windows lists the desktop's programs, idle or not.
        """
        if time.monotonic() - self._looked_for_others_s < _LOOKING_INTERVAL_S:
            return 0.0
        end_s = self.paused_s + _OUR_LOAD_FADES_S
        while reading.busy_percent > _IDLE_PERCENT and self.paused_s < end_s:
            reading = self._pause(0.1)
        self._looked_for_others_s = time.monotonic()
        return reading.busy_percent

    def _let_cool(self, wanted_c: float) -> None:
        """A board without a fan heats up in a long measurement, and then halves its clock."""
        if not self.paused_s:
            log.info("The device is slowing itself because of heat, so it is given time to cool.")
        end_s = min(self.paused_s + _LONGEST_PAUSE_S, _ALL_PAUSES_S)
        while self.paused_s < end_s:
            now = self._pause(1)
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
        shared = any(sample.busy_percent > _IDLE_PERCENT for sample in self.samples)
        found = ["another process was using the card"] if shared else []
        throttled = [sample.throttles for sample in self.samples if sample.throttles]
        if len(throttled) > _MAX_THROTTLED_SHARE * len(self.samples):
            causes = ", ".join(sorted(set().union(*throttled)))
            found.append(f"the {'device' if self._is_board else 'card'} throttled ({causes})")
        return found
