"""What the processor and its board are, and what they can do."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from densenas.core.cards import Card, list_cards

_ROOT = Path("/")
_CPU_INFO = _ROOT / "proc/cpuinfo"
# Those of an ARM processor that decide which kernels a runtime takes.
_ARM_FEATURES = ("asimddp", "asimdhp", "bf16", "i8mm", "sve", "sme")


@dataclass(frozen=True)
class Machine:
    """`needs_venv` says that the system forbids pip to install into this Python."""

    cpu: str
    board: str
    cards: list[Card]
    has_jetpack: bool
    system: str
    architecture: str
    memory_bytes: int | None
    python: str
    python_version: tuple[int, int]
    needs_venv: bool

    def card(self, gpu: int | None) -> Card | None:
        """None for the CPU. A card that is not there is taken for a current one, for advice."""
        if gpu is None:
            return None
        return self.cards[gpu] if gpu < len(self.cards) else Card(gpu, "GPU", (99, 0), "", "")

    def device_name(self, card: Card | None) -> str:
        """A board's name comes first: a Jetson Orin Nano and an AGX Orin name their GPU alike."""
        part = card.name if card else self.cpu
        return f"{self.board} ({part})" if self.board else part


def system_text(path: Path) -> str:
    """Empty where the system has no such file, or its driver has no value."""
    try:
        return path.read_text("utf-8", "replace").strip("\0\n ")
    except (OSError, TypeError):  # A Jetson's sleeping sensor gives the second.
        return ""


def cpu_name(info: Path = _CPU_INFO) -> str:
    if platform.system() == "Darwin":  # `platform` calls every Apple processor "arm".
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    pairs = (line.partition(":") for line in reversed(system_text(info).splitlines()))
    first = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    name = first.get("model name") or first.get("CPU part")
    if name and "cpu family" in first:
        # A virtual machine may give every generation one name, such as "AMD EPYC".
        return f"{name} (family {first['cpu family']}, model {first['model']})"
    return name or platform.processor() or platform.machine()


def board_name(root: Path = _ROOT) -> str:
    """Without its revision, which does not change its speed."""
    return re.sub(r" Rev [\d.]+$", "", system_text(root / "proc/device-tree/model"))


def has_jetpack(root: Path = _ROOT) -> bool:
    """An Orin's name need not say "Jetson", and another maker's carrier board has its own name."""
    named = re.search("jetson|^nvidia", board_name(root), re.IGNORECASE)
    return bool(named) or (root / "etc/nv_tegra_release").exists()


def architecture() -> str:
    """That of this Python. The 32-bit Raspberry Pi OS has a 64-bit kernel, which `uname` names."""
    kernel = platform.machine()
    return "armv7l" if kernel == "aarch64" and sys.maxsize < 2**32 else kernel


def sums_overflow(info: Path = _CPU_INFO) -> bool:
    """Without VNNI, an x86 sum of INT8 products overflows unless the weights have 7 bits."""
    # OpenVINO keeps to older instructions if this is set.
    has_vnni = "vnni" in system_text(info) and "ONEDNN_MAX_CPU_ISA" not in os.environ
    return platform.machine().lower() in ("x86_64", "amd64") and not has_vnni


def system_settings(root: Path = _ROOT) -> dict[str, str]:
    """What decides a latency besides the device's name, where the system tells it."""
    features = re.search(r"^Features\s*:(.*)", system_text(root / "proc/cpuinfo"), re.MULTILINE)
    mode = re.search(r"pmode:(\d+)", system_text(root / "var/lib/nvpmodel/status"))
    found = {"governor": system_text(root / "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")}
    if features:
        present = [name for name in _ARM_FEATURES if name in features[1].split()]
        found["arm_features"] = " ".join([f"{sys.maxsize.bit_length() + 1}-bit", *present])
    if mode:
        found["power_mode"] = str(int(mode[1]))
    return {key: value for key, value in found.items() if value}


def this_machine() -> Machine:
    memory = re.search(r"MemAvailable: *(\d+)", system_text(_ROOT / "proc/meminfo"))
    managed = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    return Machine(
        cpu=cpu_name(),
        board=board_name(),
        cards=list_cards(),
        has_jetpack=has_jetpack(),
        system=platform.system(),
        architecture=architecture(),
        memory_bytes=int(memory[1]) << 10 if memory else None,
        python=sys.executable,
        python_version=sys.version_info[:2],
        needs_venv=managed and sys.prefix == sys.base_prefix,
    )


def is_installed(module: str) -> bool:
    """`a|b` asks for either."""
    return any(map(find_spec, module.split("|")))
