"""The machine's cards, from the CUDA driver itself.

That works with any build of torch, and on a Jetson, which has no NVML.
"""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass

from densenas.core.errors import DensenasError

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NO_DEVICE = 100
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    capability: tuple[int, int]
    driver: str  # The newest CUDA version that the driver supports.
    pci_bus_id: str


def _query_cards() -> list[Card]:
    try:
        cuda = ctypes.CDLL(_DRIVER)
    except OSError:
        raise DensenasError(
            "No NVIDIA driver was found, so there is no GPU to use. Install the driver (in Docker, "
            "add --gpus all), or work on the CPU: leave out --gpu, and export ONNX."
        ) from None

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            cause = "sees no GPU" if status == _NO_DEVICE else f"failed with CUDA error {status}"
            raise DensenasError(
                f"The NVIDIA driver {cause}. Check nvidia-smi and CUDA_VISIBLE_DEVICES (reboot "
                "after a driver update), or leave out --gpu to measure on the CPU."
            )

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    def text(function: str, device: int) -> str:
        buffer = ctypes.create_string_buffer(256)
        call(function, buffer, len(buffer), device)
        return buffer.value.decode()

    call("cuInit", 0)
    version = number("cuDriverGetVersion")
    devices = [number("cuDeviceGet", index) for index in range(number("cuDeviceGetCount"))]
    return [
        Card(
            index,
            text("cuDeviceGetName", device),
            (
                number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device),
                number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device),
            ),
            f"CUDA {version // 1000}.{version % 1000 // 10}",
            text("cuDeviceGetPCIBusId", device),
        )
        for index, device in enumerate(devices)
    ]


def list_cards() -> list[Card]:
    """Empty without a working driver."""
    try:
        return _query_cards()
    except DensenasError:
        return []


def find_card(index: int, cards: list[Card] | None = None) -> Card:
    cards = cards or _query_cards()
    if not 0 <= index < len(cards):
        present = ", ".join(f"{card.index} ({card.name})" for card in cards) or "none"
        raise DensenasError(f"There is no GPU {index}. Give --gpu one of: {present}.")
    return cards[index]


def has_fast_fp16(card: Card) -> bool:
    # Consumer Pascal (6.1) computes in FP16 at a 64th of its FP32 rate.
    return card.capability >= (5, 3) and card.capability != (6, 1)


def has_fast_int8(card: Card) -> bool:
    """From the DP4A instruction on. The P100 and the Jetson TX2 lack it."""
    return card.capability == (6, 1) or card.capability >= (7, 0)


def check_precision(card: Card, precision: str) -> None:
    supported = {
        "fp16": has_fast_fp16(card),
        "tf32": card.capability >= (8, 0),
        "int8": has_fast_int8(card),
    }
    if not supported.get(precision, True):
        raise DensenasError(
            f"The {card.name} has no fast {precision.upper()}. Use --precision fp32."
        )
