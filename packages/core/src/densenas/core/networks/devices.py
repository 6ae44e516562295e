"""What torch can do with this machine, and what makes it quick there."""

import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

from densenas.core.errors import log
from densenas.core.networks.modules import build_layers, to_device
from densenas.core.ops.layers import Layer

PASCAL_TORCH = (
    "For a Pascal card such as the TITAN Xp, install torch 2.14 or earlier from PyTorch's cu126 "
    "index; for a Jetson, NVIDIA's build; for a newer card, the default build."
)


# Jetsons take only machine code of their own. From CUDA 13.2 on, the Orin takes its generation's.
_JETSONS, _ORIN = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}, (8, 7)


def has_kernels(capability: tuple[int, int], built_for: list[str], cuda: tuple[int, ...]) -> bool:
    """Machine code runs on later cards of its generation; PTX runs on any later card."""
    apart = _JETSONS - ({_ORIN} if cuda >= (13, 2) else set())
    for name in built_for:
        if match := re.match(r"(sm|compute)_(\d+)(\d)", name):
            target = int(match[2]), int(match[3])
            related = target[0] == capability[0] and not {target, capability} & apart
            if target == capability or (target < capability and (match[1] == "compute" or related)):
                return True
    return False


def torch_problem(index: int) -> str | None:
    """Why torch cannot run on that card, with the fix; None if it can."""
    if torch.version.cuda is None:
        return f"This torch ({torch.__version__}) is the CPU build. {PASCAL_TORCH}"
    cuda = tuple(map(int, torch.version.cuda.split(".")))
    # torch warns at length about the very things that are reported here.
    with warnings.catch_warnings(record=True) as said:
        if not torch.cuda.is_available() or index >= torch.cuda.device_count():
            return (
                f"This torch needs a driver for CUDA {torch.version.cuda}, and cannot open GPU "
                f"{index}. Update the driver, or install a torch for an older CUDA. {PASCAL_TORCH}"
            )
        capability = torch.cuda.get_device_capability(index)
        if not has_kernels(capability, torch.cuda.get_arch_list(), cuda):
            name = torch.cuda.get_device_name(index)
            return f"This torch ({torch.__version__}) has no kernels for the {name}. {PASCAL_TORCH}"
    for warning in said:
        log.warning("torch says: %s", warning.message)
    return None


@contextmanager
def float32_math(*, tf32: bool, tune: bool = True) -> Iterator[None]:
    """Set whether float32 on a GPU may use TF32, and whether cuDNN times its algorithms."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = tf32, tf32, tune
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = before


@contextmanager
def without_tf32() -> Iterator[None]:
    """For all but a training's own steps. torch rounds convolutions to TF32 unless it is told."""
    with float32_math(tf32=False, tune=torch.backends.cudnn.benchmark):
        yield


def half_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """The more exact first. Only tensor cores gain from them, and Volta's know no BF16."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return (torch.float16, torch.bfloat16)[: max(0, major - 6)]


MemoryFormat = Literal["channels_last", "channels_first"]
FORMATS: dict[MemoryFormat, torch.memory_format] = {
    "channels_last": torch.channels_last,
    "channels_first": torch.contiguous_format,
}
_PROBE = (
    Layer("mbconv_k3_t6", 24, 24),
    Layer("mbconv_k5_t3", 24, 48, 2),
    Layer("mbconv_k7_t3", 48, 96, 2),
    Layer("basic_block", 96, 96),
    Layer("mbconv_k5_t6", 96, 96),
)
_PROBE_PX, _ROUNDS = 56, 8


def time_formats(
    device: torch.device, dtype: torch.dtype, batch_size: int, backward: bool
) -> dict[MemoryFormat, float]:
    """The best seconds of a few layers in each format, in alternating rounds."""
    best_s = dict.fromkeys(FORMATS, float("inf"))
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(backward):
        images = torch.randn(batch_size, _PROBE[0].in_channels, _PROBE_PX, _PROBE_PX)
        modules = {name: build_layers(_PROBE).train(backward).to(dtype) for name in FORMATS}
        for name, module in modules.items():
            to_device(module, device, FORMATS[name])
        for name in [*FORMATS] * _ROUNDS:
            x = images.to(device, dtype, memory_format=FORMATS[name])
            x.sum().item()  # Reading a value waits for the device.
            began_s, total = time.perf_counter(), modules[name](x).sum()
            if backward:
                total.backward()
            total.item()
            best_s[name] = min(best_s[name], time.perf_counter() - began_s)
    return best_s


@cache
def quickest_format(
    device: torch.device, dtype: torch.dtype, batch_size: int, backward: bool
) -> MemoryFormat:
    """oneDNN is made for channels-last. cuDNN is only on some cards, and in some precisions."""
    if device.type != "cuda":
        return "channels_last"
    times_s = time_formats(device, dtype, batch_size, backward)
    return min(times_s, key=times_s.__getitem__)
