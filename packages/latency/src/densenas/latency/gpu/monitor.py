"""Watching a card while it is timed: clocks, power, temperature and other processes."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any

from densenas.core.progress import log
from densenas.latency.gpu.cards import Card

_INTERVAL_S = 0.25
# NVML's bits for clocks that were lowered against the user's will.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat"}
_MAX_THROTTLED_SHARE = 0.1


@dataclass
class Reading:
    values: dict[str, float] = field(default_factory=dict)
    throttles: set[str] = field(default_factory=set)
    other_processes: int = 0


class Monitor:
    """The timer asks for a sample between rounds, so none is taken while engines are built.

    It is idle without a card, or without NVML.
    """

    def __init__(self, card: Card | None) -> None:
        self._card, self._sampled_s = card, -_INTERVAL_S
        self.own_processes = 1
        self.samples: list[Reading] = []

    @cached_property
    def _nvml(self) -> tuple[Any, Any] | None:
        if self._card is None:
            return None
        try:
            import pynvml as nvml

            nvml.nvmlInit()
            # NVML numbers cards differently from CUDA.
            return nvml, nvml.nvmlDeviceGetHandleByPciBusId(self._card.pci_bus_id)
        except Exception as error:  # Missing, or present on a Jetson and unable to start.
            log.info("No clocks or temperature: NVML (nvidia-ml-py) is unavailable: %s", error)
            return None

    def close(self) -> None:
        if started := vars(self).pop("_nvml", None):
            nvml, _ = started
            nvml.nvmlShutdown()

    def sample(self) -> None:
        if self._nvml is None or time.monotonic() - self._sampled_s < _INTERVAL_S:
            return
        (nvml, handle), reading = self._nvml, Reading()
        # Cards differ in which of these they report.
        for name, query, argument in (
            ("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            ("memory_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
            ("temperature_c", nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        ):
            with suppress(nvml.NVMLError):
                reading.values[name] = query(handle, argument)
        with suppress(nvml.NVMLError):
            reading.values["power_w"] = nvml.nvmlDeviceGetPowerUsage(handle) / 1e3
        with suppress(nvml.NVMLError):
            bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
            reading.throttles = {why for bit, why in _THROTTLES.items() if bits & bit}
        with suppress(nvml.NVMLError):
            # Counted, not matched by number: a container sees the host's process numbers.
            running = len(nvml.nvmlDeviceGetComputeRunningProcesses(handle))
            reading.other_processes = max(0, running - self.own_processes)
        self.samples.append(reading)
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
        shared = any(sample.other_processes for sample in self.samples)
        found = ["another process was using the card"] if shared else []
        throttled = [sample.throttles for sample in self.samples if sample.throttles]
        if len(throttled) > _MAX_THROTTLED_SHARE * len(self.samples):
            found.append(f"the card throttled ({', '.join(sorted(set().union(*throttled)))})")
        return found
