"""Watching a card while it is timed: clocks, temperature, throttling and other processes."""

import threading
from collections import defaultdict
from contextlib import AbstractContextManager, suppress
from statistics import median
from typing import Any

from densenas.core.progress import log
from densenas.latency.gpu.cards import Card

_INTERVAL_S = 0.5
# NVML's bits for clocks that were lowered against the user's will.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat"}
_MAX_THROTTLED_SHARE = 0.1


class Monitor(AbstractContextManager["Monitor"]):
    """Samples in the background, and warns on leaving. Idle without a card, or without NVML."""

    def __init__(self, card: Card | None, own_processes: int = 1) -> None:
        self._card, self._own_processes = card, own_processes
        self._values: dict[str, list[float]] = defaultdict(list)
        self._throttles: list[set[str]] = []
        self._others = 0
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> "Monitor":
        if self._card is None:
            return self
        try:
            import pynvml as nvml

            nvml.nvmlInit()
            # NVML numbers cards differently from CUDA.
            handle = nvml.nvmlDeviceGetHandleByPciBusId(self._card.pci_bus_id)
        except Exception as error:  # Missing, or present on a Jetson and unable to start.
            log.info("No clocks or temperature: NVML (nvidia-ml-py) is unavailable: %s", error)
            return self
        self._sample(nvml, handle)
        self._thread = threading.Thread(target=self._watch, args=(nvml, handle), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._thread:
            self._thread.join()
        for warning in self.warnings:
            log.warning("These times may be off: %s.", warning)

    def _watch(self, nvml: Any, handle: Any) -> None:
        while not self._done.wait(_INTERVAL_S):
            self._sample(nvml, handle)
        nvml.nvmlShutdown()

    def _sample(self, nvml: Any, handle: Any) -> None:
        # Cards differ in which of these they report.
        for name, query, argument in (
            ("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            ("memory_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
            ("temperature_c", nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        ):
            with suppress(nvml.NVMLError):
                value = query(handle, argument)
                self._values[name].append(value)
        with suppress(nvml.NVMLError):
            bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
            self._throttles.append({why for bit, why in _THROTTLES.items() if bits & bit})
        with suppress(nvml.NVMLError):
            # Counted, not matched by number: a container sees the host's process numbers.
            running = len(nvml.nvmlDeviceGetComputeRunningProcesses(handle))
            self._others = max(self._others, running - self._own_processes)

    @property
    def readings(self) -> dict[str, float]:
        summaries = {"min": min, "median": median, "max": max}
        return {
            f"{label}_{name}": float(summarise(values[:]))  # type: ignore[operator]
            for name, values in list(self._values.items())
            for label, summarise in summaries.items()
            if values
        }

    @property
    def warnings(self) -> list[str]:
        found = ["another process was using the card"] if self._others else []
        throttled = [causes for causes in self._throttles[:] if causes]
        if len(throttled) > _MAX_THROTTLED_SHARE * len(self._throttles):
            found.append(f"the card throttled ({', '.join(sorted(set().union(*throttled)))})")
        return found
