"""What the processor is, and what it can do."""

from __future__ import annotations

import platform
import subprocess
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")


def cpu_name(info: Path = _CPU_INFO) -> str:
    if platform.system() == "Darwin":  # `platform` calls every Apple processor "arm".
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    lines = info.read_text().splitlines() if info.exists() else []
    pairs = (line.partition(":") for line in reversed(lines))
    first = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    name = first.get("model name") or first.get("CPU part")
    if name and "cpu family" in first:
        # A virtual machine may give every generation one name, such as "AMD EPYC".
        return f"{name} (family {first['cpu family']}, model {first['model']})"
    return name or platform.processor() or platform.machine()


def sums_overflow(info: Path = _CPU_INFO) -> bool:
    """Without VNNI, an x86 sum of INT8 products overflows unless the weights have 7 bits."""
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return x86 and not (info.exists() and "vnni" in info.read_text())
