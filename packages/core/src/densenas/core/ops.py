"""The names of ops, and which description each one means."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated

from pydantic import AfterValidator

from densenas.core import blocks
from densenas.core.primitives import Linear, Node

SKIP = "skip"
Describe = Callable[[int, int, int], list[Node]]

_K, _T = "k(?P<k>[13579])", "t(?P<t>[1-8])"
_E, _SE = "e(?P<e>[1-9][0-9]{0,3})", "(?:_(?P<hard>h)?se(?P<se>[1-9][0-9]{0,3}))?"
_ACT = "(?P<act>relu|relu6|hswish|silu)"
# Name pattern: how errors spell it, and its description.
_CHOOSABLE: dict[str, tuple[str, Callable[..., list[Node]]]] = {
    f"mbconv_{_K}_{_T}(?P<se>_se)?": ("mbconv_kK_tT, mbconv_kK_tT_se", blocks.mbconv),
    f"fused_{_K}_{_T}": ("fused_kK_tT", blocks.fused),
    f"fused_{_K}_{_E}_{_ACT}": ("fused_kK_eE_ACT", blocks.fused),
    f"ir_{_K}_{_E}{_SE}_{_ACT}": ("ir_kK_eE[_seS|_hseS]_ACT", blocks.inverted_residual),
    f"ds_{_K}{_SE}_{_ACT}": ("ds_kK[_seS|_hseS]_ACT", blocks.inverted_residual),
    f"uib_a(?P<a>[03579])_k(?P<k>[03579])_{_E}_{_ACT}": ("uib_aK_kK_eE_ACT", blocks.universal),
    f"basic_block(?:_{_E})?": ("basic_block[_eE]", blocks.basic_block),
    f"bottle_neck(?:_{_E})?": ("bottle_neck[_eE]", blocks.bottle_neck),
    f"conv_{_K}(?:_{_ACT})?": ("conv_kK[_ACT]", blocks.conv),
}
SPELLINGS = ", ".join(spelling for spelling, _ in _CHOOSABLE.values())
TAIL_PATTERN = f"tail(?:(?:_{_E}(?P<norm>_norm)?)?_{_ACT})?"
# Ops that are never candidates.
_STRUCTURAL: dict[str, Callable[..., list[Node]]] = {
    "maxpool": blocks.maxpool,
    f"depthwise_{_K}": blocks.frame,
    TAIL_PATTERN: blocks.tail,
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
            given = {k: int(v) if v.isdigit() else v for k, v in match.groupdict().items() if v}
            return Op(family, partial(describe, **given))
    raise KeyError(name)


def _check_name(name: str) -> str:
    if not any(re.fullmatch(pattern, name) for pattern in _CHOOSABLE):
        hint = " (every stacking layer can be skipped: do not list it)" if name == SKIP else ""
        raise ValueError(
            f"unknown op '{name}'{hint}. Use {SPELLINGS}, with K odd up to 9, T from 1 to 8, "
            "widths E and S, and ACT one of relu, relu6, hswish and silu"
        )
    return name


OpName = Annotated[str, AfterValidator(_check_name)]
FixedOpName = Annotated[str, AfterValidator(lambda n: n if n == "maxpool" else _check_name(n))]
