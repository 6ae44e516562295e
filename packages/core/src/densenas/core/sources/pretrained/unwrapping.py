"""Finding one network among all the tensors of a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

_NUMBERED_STAGE = "4.0.conv1.weight"
# A tensor by which each way of naming a network is known.
_MARKS = ("conv_stem.weight", "features.0.0.weight", "layer1.0.conv1.weight", _NUMBERED_STAGE)
# A ResNet's children in a `Sequential`, as fastai and many Lightning modules keep them.
_NUMBERED = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_AVERAGED = re.compile(r"(?i:(?<![a-z])(ema|swa)(?![a-z])|averag|shadow)|Ema")
# It marks the tensors that lie beside the network, where a wrapper may keep its head.
BESIDE = "^"


def _inside(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    numbers = _NUMBERED if prefix + _NUMBERED_STAGE in tensors else {}
    parts = (
        (*name.removeprefix(prefix).partition("."), tensor)
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    )
    return {numbers.get(first, first) + dot + rest: tensor for first, dot, rest, tensor in parts}


def unwrapped(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The tensors without a prefix such as `module.`, and which of several copies they are."""
    prefixes = [
        name.removesuffix(mark)
        for name in tensors
        for mark in _MARKS
        if f".{name}".endswith(f".{mark}")
    ] or [""]
    prefix = next(filter(_AVERAGED.search, prefixes), prefixes[0])
    # The shortest start of the prefix that no other copy has.
    starts = ["", *(prefix[: dot.end()] for dot in re.finditer(r"\.", prefix))]
    others = [other for other in prefixes if other != prefix]
    scope = next((s for s in starts if not any(o.startswith(s) for o in others)), prefix)
    state = {
        BESIDE + name: tensor
        for name, tensor in tensors.items()
        if name.startswith(scope) and not name.startswith(prefix)
    }
    state = _inside(tensors, prefix) | state
    # Some scripts average only the parameters, and keep the norms' statistics once.
    first = _inside(tensors, prefixes[0])
    state |= {n: t for n, t in first.items() if ".running_" in n and n not in state}
    kind = "averaged weights" if _AVERAGED.search(prefix) else "weights"
    return state, f"{kind} in '{scope[:-1]}'" if others else None
