"""Op families. Each is one function from a layer's shape to its primitives.

The torch module, the supernet, the MAC count and the ONNX graph all read these descriptions.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated

from pydantic import AfterValidator

from densenas.core.primitives import INPUT, Conv, Linear, Node, Weightless

SKIP = "skip"
Describe = Callable[[int, int, int], list[Node]]


def _close(name: str, conv: Conv, residual: bool) -> list[Node]:
    last = Node(name, replace(conv, ends_branch=residual))
    return [last, Node("sum", "add", (name, INPUT))] if residual else [last]


def _squeeze_excite(source: str, channels: int, squeezed: int) -> list[Node]:
    return [
        Node("se_pool", "pool"),
        Node("se_reduce", Conv(channels, squeezed, norm=False)),
        Node("se_act", "relu"),
        Node("se_expand", Conv(squeezed, channels, norm=False)),
        Node("se_gate", "sigmoid"),
        Node("se_scale", "multiply", (source, "se_gate")),
    ]


def _mbconv(cin: int, cout: int, stride: int, *, k: str, t: str, se: str | None) -> list[Node]:
    mid = cin * int(t)
    nodes = [Node("expand", Conv(cin, mid)), Node("expand_act", "relu6")] if t != "1" else []
    nodes += [Node("depthwise", Conv(mid, mid, int(k), stride, mid)), Node("act", "relu6")]
    if se:
        nodes += _squeeze_excite("act", mid, max(1, cin // 4))
    return nodes + _close("project", Conv(mid, cout), cin == cout and stride == 1)


def _fused(cin: int, cout: int, stride: int, *, k: str, t: str) -> list[Node]:
    mid = cin * int(t)
    nodes = [Node("expand", Conv(cin, mid, int(k), stride)), Node("act", "relu6")]
    return nodes + _close("project", Conv(mid, cout), cin == cout and stride == 1)


def _with_shortcut(branch: list[Node], cin: int, cout: int, stride: int) -> list[Node]:
    projected = cin != cout or stride != 1
    shortcut = [Node("shortcut", Conv(cin, cout, 1, stride), (INPUT,))] if projected else []
    total = Node("sum", "add", (branch[-1].name, "shortcut" if projected else INPUT))
    return [*branch, *shortcut, total, Node("sum_act", "relu")]


def _basic_block(cin: int, cout: int, stride: int) -> list[Node]:
    branch = [
        Node("first", Conv(cin, cout, 3, stride)),
        Node("act", "relu"),
        Node("second", Conv(cout, cout, 3, ends_branch=True)),
    ]
    return _with_shortcut(branch, cin, cout, stride)


def _bottle_neck(cin: int, cout: int, stride: int) -> list[Node]:
    mid = max(1, cout // 4)
    branch = [
        Node("reduce", Conv(cin, mid)),
        Node("reduce_act", "relu"),
        Node("conv", Conv(mid, mid, 3, stride)),
        Node("act", "relu"),
        Node("restore", Conv(mid, cout, ends_branch=True)),
    ]
    return _with_shortcut(branch, cin, cout, stride)


def _conv(cin: int, cout: int, stride: int, *, k: str, relu: str | None) -> list[Node]:
    activation: Weightless = "relu" if relu else "relu6"
    return [Node("conv", Conv(cin, cout, int(k), stride)), Node("act", activation)]


def _depthwise(cin: int, cout: int, stride: int, *, k: str) -> list[Node]:
    return [Node("conv", Conv(cin, cout, int(k), stride, cin)), Node("act", "relu")]


def _tail(cin: int, cout: int, stride: int) -> list[Node]:
    return [Node("conv", Conv(cin, cout)), Node("act", "relu6"), Node("pool", "pool")]


_KERNEL, _EXPANSION = "k(?P<k>[13579])", "t(?P<t>[1-8])"
# Name pattern: how errors spell it, and its description.
_CHOOSABLE: dict[str, tuple[str, Callable[..., list[Node]]]] = {
    f"mbconv_{_KERNEL}_{_EXPANSION}(?P<se>_se)?": ("mbconv_kK_tT, mbconv_kK_tT_se", _mbconv),
    f"fused_{_KERNEL}_{_EXPANSION}": ("fused_kK_tT", _fused),
    "basic_block": ("basic_block", _basic_block),
    "bottle_neck": ("bottle_neck", _bottle_neck),
    f"conv_{_KERNEL}(?P<relu>_relu)?": ("conv_kK, conv_kK_relu", _conv),
}
SPELLINGS = ", ".join(spelling for spelling, _ in _CHOOSABLE.values())
# Ops that only the library places.
_STRUCTURAL: dict[str, Callable[..., list[Node]]] = {
    f"depthwise_{_KERNEL}": _depthwise,
    "tail": _tail,
    "pool": lambda cin, cout, stride: [Node("pool", "pool")],
    "classifier": lambda cin, cout, stride: [Node("linear", Linear(cin, cout))],
}


@dataclass(frozen=True)
class Op:
    """`family` names the ops that may share weights, as slices of the largest."""

    family: str
    describe: Describe


@cache
def find_op(name: str) -> Op:
    known = {pattern: describe for pattern, (_, describe) in _CHOOSABLE.items()} | _STRUCTURAL
    for pattern, describe in known.items():
        if match := re.fullmatch(pattern, name):
            # Without an expansion, the depthwise kernels see other channels altogether.
            family = "separable" if re.match("mbconv.*_t1", name) else name.split("_")[0]
            return Op(family, partial(describe, **match.groupdict()))
    raise KeyError(name)


def _check_name(name: str) -> str:
    if not any(re.fullmatch(pattern, name) for pattern in _CHOOSABLE):
        hint = " (every stacking layer can be skipped: do not list it)" if name == SKIP else ""
        raise ValueError(
            f"unknown op '{name}'{hint}. Use {SPELLINGS}, with K odd up to 9 and T from 1 to 8"
        )
    return name


OpName = Annotated[str, AfterValidator(_check_name)]
