"""A card's clocks, power, temperature and load, from NVML."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from densenas.core.cards import Card
from densenas.core.errors import log

# NVML's bits for clocks that were lowered against the user's will.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat"}


class Reading(NamedTuple):
    """`busy_percent` is the share of the card's last sample period in which a kernel ran."""

    values: dict[str, float]
    throttles: list[str]
    busy_percent: float = 0.0


class CardSensors:
    """There are no readings without a card, or without NVML."""

    def __init__(self, card: Card | None) -> None:
        self._card = card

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

    def read(self) -> Reading | None:
        if self._nvml is None:
            return None
        (nvml, handle), values, throttles, busy_percent = self._nvml, {}, [], 0.0
        # Cards differ in which of these they report.
        for name, query, argument in (
            ("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            ("memory_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
            ("temperature_c", nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        ):
            with suppress(nvml.NVMLError):
                values[name] = query(handle, argument)
        with suppress(nvml.NVMLError):
            values["power_w"] = nvml.nvmlDeviceGetPowerUsage(handle) / 1e3
        with suppress(nvml.NVMLError):
            bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
            throttles = [why for bit, why in _THROTTLES.items() if bits & bit]
        with suppress(nvml.NVMLError):
            busy_percent = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return Reading(values, throttles, busy_percent)
