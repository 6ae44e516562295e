"""Real CPU tensors that pose as being on a card, and raise where CUDA would.

This finds tensors in the wrong place. It says nothing of cuDNN, streams, CUDA graphs or NCCL.
"""

from collections import Counter
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
# These take tensors of both places.
_ACROSS = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "__setitem__", "__getitem__"}


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Posing(TorchFunctionMode):
    """`convolutions` counts those on the card by their type, and whether they were trained.

    `in_tf32` counts those that cuDNN would round to TF32, by whether they were trained.
    """

    def __init__(self, has_float64=True):
        super().__init__()
        self.has_float64, self.convolutions, self.in_tf32 = has_float64, Counter(), Counter()

    def _placed(self, result, there):
        for tensor in _tensors(result) if there else ():
            if tensor.dtype == torch.float64 and not self.has_float64:
                raise TypeError("This device has no float64.")
            tensor.untyped_storage().on_card = True
        return result

    def _moved(self, tensor, *arguments, copy=False, **options):
        device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **options)
        there = device.type == "cuda" if device else on_card(tensor)
        there = on_card(arguments[0]) if _tensors(arguments[:1]) else there
        how = {"copy": copy or there != on_card(tensor), "memory_format": memory_format}
        return self._placed(tensor.to(HOST, dtype, **how), there)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            there = on_card(args[0])
            answers = {"device": CARD if there else HOST, "is_cuda": there, "is_cpu": not there}
            if (asked := func.__self__.__name__) in answers:
                return answers[asked]
            return self._placed(func(*args), there)
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._moved(*args, *[name] * (name != "to"), **kwargs)
        # A copy's second argument holds all that has been copied so far.
        inputs = _tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))
        there = any(map(on_card, inputs))
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError("A tensor on cuda:0 cannot become a NumPy array.")
        stray = [t for t in inputs if there and t.dim() and not on_card(t)]
        indexes_host = name == "__getitem__" and there and not on_card(args[0])
        if indexes_host or (stray and name not in _ACROSS):
            raise RuntimeError(f"{name} found at least two devices, cuda:0 and cpu.")
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", HOST
        if there and kwargs.get("generator"):
            raise RuntimeError(f"{name} was given the CPU's generator.")
        if name.startswith("_fused_"):
            for same in zip(*(a for a in args[:3] if a), strict=True):
                long = {
                    tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1)
                    for t in same
                }
                assert len(long) == 1, "A fused optimiser's tensors differ in their strides."
        result = func(*args, **kwargs)
        if name == "conv2d" and there:
            self.convolutions[result.dtype, result.requires_grad] += 1
            if result.dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
                self.in_tf32[result.requires_grad] += 1
        return result if name == "copy_" else self._placed(result, there)


def pose_as(card, monkeypatch, **limits):
    """Makes torch see that card. Work must then run inside the mode that this returns."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "is_current_stream_capturing": False,
        "get_device_capability": card.capability,
        "get_device_name": card.name,
        "get_arch_list": ["sm_60", "sm_80"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    on_host = partial(torch.autocast, "cpu")
    monkeypatch.setattr(torch, "autocast", lambda device, dtype: on_host(dtype))
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, *rest):
        return {(lists[0][0].device, dtype): v for (_, dtype), v in group(lists, *rest).items()}

    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)
    return Posing(**limits)
