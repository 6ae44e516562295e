"""Watching a card while it is timed: clocks, power, temperature and other processes."""

import time
from collections.abc import Callable
from statistics import median

from densenas.latency.timing.gpu.sensors import Reading

_INTERVAL_S = 0.25
_MAX_THROTTLED_SHARE = 0.1


class Monitor:
    """The timer asks for a sample between rounds, so none is taken while engines are built."""

    def __init__(self, sense: Callable[[], Reading | None]) -> None:
        self._sense, self._sampled_s = sense, -_INTERVAL_S
        # Counted, not matched by number: a container sees the host's process numbers.
        self.own_processes = 1
        self.samples: list[Reading] = []

    def sample(self) -> None:
        if time.monotonic() - self._sampled_s >= _INTERVAL_S:
            if reading := self._sense():
                others = max(0, reading.processes - self.own_processes)
                self.samples.append(reading._replace(processes=others))
            self._sampled_s = time.monotonic()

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
            found.append(f"the card throttled ({', '.join(sorted(set().union(*throttled)))})")
        return found
