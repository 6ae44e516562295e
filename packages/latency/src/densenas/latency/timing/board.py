"""A board's temperature and clock, and whether it is being slowed."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path

from densenas.latency.timing.gpu.sensors import Reading
from densenas.latency.timing.machine import system_text

HEAT = "heat"
# The bits of `vcgencmd get_throttled` that tell of the present.
_PI_THROTTLES = {0x1: "low voltage", 0x2: HEAT, 0x8: HEAT}
# Cooling devices that lower a clock. The others are fans and alerts.
_SLOWS = re.compile("cpufreq|devfreq|balanced")


def _numbers(root: Path, pattern: str) -> list[int]:
    return [int(text) for text in map(system_text, root.glob(pattern)) if text.isdigit()]


def _pi_throttles() -> list[str]:
    """A Raspberry Pi is slowed by its firmware, of which Linux knows nothing."""
    if not (program := shutil.which("vcgencmd")):
        return []
    said = subprocess.run([program, "get_throttled"], capture_output=True, text=True).stdout
    bits = re.search(r"throttled=(0x\w+)", said)
    return [why for bit, why in _PI_THROTTLES.items() if bits and int(bits[1], 16) & bit]


def read_board(root: Path = Path("/")) -> Reading | None:
    thermal = root / "sys/class/thermal"
    # The power controller of an older Jetson always says 100 °C.
    degrees = [n / 1e3 for n in _numbers(thermal, "thermal_zone*/temp") if n != 100_000]
    clocks = _numbers(root, "sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq")
    values = {"temperature_c": max(degrees, default=0), "clock_mhz": max(clocks, default=0) / 1e3}
    throttles = _pi_throttles() + [
        HEAT
        for cooler in thermal.glob("cooling_device*")
        if _SLOWS.search(system_text(cooler / "type")) and any(_numbers(cooler, "cur_state"))
    ]
    values = {name: value for name, value in values.items() if value}
    return Reading(values, sorted(set(throttles))) if values or throttles else None
