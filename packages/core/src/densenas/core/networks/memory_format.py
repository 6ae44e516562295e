"""Whether channels come first or last in memory, which decides how quick convolutions are."""

import time
from functools import cache
from typing import Literal

import torch

from densenas.core.networks.modules import build_layers, to_device
from densenas.core.ops.layers import Layer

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
