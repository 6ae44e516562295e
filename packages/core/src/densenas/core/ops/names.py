"""The names of ops, and which description each one means."""

import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator

from densenas.core.ops import detector, families
from densenas.core.ops.families import Op
from densenas.core.ops.primitives import Linear, Node

SKIP = "skip"
Describe = Callable[[Op, int, int, int], list[Node]]

_K, _T = "_k(?P<kernel>[13579])", "_t(?P<expansion>[1-8])"
_E, _ACT = "_e(?P<inner_width>[1-9][0-9]{0,3})", "_(?P<act>relu|relu6|hswish|silu)"
_GATE = "(?:_(?P<gate>h?se)(?P<squeezed_width>[1-9][0-9]{0,3}))?"
_KERNELS = "_a(?P<start_kernel>[03579])_k(?P<kernel>[03579])"
_TAIL = f"(?:(?:{_E}(?:_(?P<norm>norm))?)?{_ACT})?"
# A kind, and the pattern of the rest of its name: how errors spell it, and its description.
_CHOOSABLE: dict[tuple[str, str], tuple[str, Describe]] = {
    ("mbconv", f"{_K}{_T}(?:_(?P<gate>se))?"): ("mbconv_kK_tT, mbconv_kK_tT_se", families.mbconv),
    ("fused", _K + _T): ("fused_kK_tT", families.fused),
    ("fused", _K + _E + _ACT): ("fused_kK_eE_ACT", families.fused),
    ("ir", _K + _E + _GATE + _ACT): ("ir_kK_eE[_seS|_hseS]_ACT", families.inverted_residual),
    ("ds", _K + _GATE + _ACT): ("ds_kK[_seS|_hseS]_ACT", families.inverted_residual),
    ("uib", _KERNELS + _E + _ACT): ("uib_aK_kK_eE_ACT", families.universal),
    ("basic_block", f"(?:{_E})?"): ("basic_block[_eE]", families.basic_block),
    ("bottle_neck", f"(?:{_E})?"): ("bottle_neck[_eE]", families.bottle_neck),
    ("conv", f"{_K}(?:{_ACT})?"): ("conv_kK[_ACT]", families.conv),
    ("residual", _K): ("residual_kK", families.residual),
}
SPELLINGS = ", ".join(spelling for spelling, _ in _CHOOSABLE.values())
_NECK = "(?:_k(?P<kernel>3))?_s(?P<finest_stride>2|4|8|16)_d(?P<depth>[1-4])"
TAIL_PATTERN = f"(?:tail{_TAIL}|neck{_NECK})"
_ALL: dict[tuple[str, str], Describe] = {
    **{key: describe for key, (_, describe) in _CHOOSABLE.items()},
    ("maxpool", ""): families.maxpool,
    ("depthwise", _K): families.frame,
    ("tail", _TAIL): families.tail,
    ("pool", ""): lambda op, cin, cout, stride: [Node("pool", "pool")],
    ("classifier", ""): lambda op, cin, cout, stride: [Node("linear", Linear(cin, cout))],
    ("neck", f"{_NECK}(?:_l[0-9]+)*"): detector.neck,
    (detector.HEAD, ""): detector.head,
}
DESCRIPTIONS = {kind: describe for (kind, _), describe in _ALL.items()}


@cache
def parse_op(name: str) -> Op:
    for kind, pattern in _ALL:
        if match := re.fullmatch(kind + pattern, name):
            parts = ((key, text) for key, text in match.groupdict().items() if text)
            values: dict[str, Any] = {k: int(text) if text.isdigit() else text for k, text in parts}
            return Op(kind, lateral_widths=(*map(int, re.findall("_l([0-9]+)", name)),), **values)
    raise KeyError(name)


def _check_name(name: str) -> str:
    if not any(re.fullmatch(kind + pattern, name) for kind, pattern in _CHOOSABLE):
        hint = " (every stacking layer can be skipped: do not list it)" if name == SKIP else ""
        raise ValueError(
            f"unknown op '{name}'{hint}. Use {SPELLINGS}, with K odd up to 9, T from 1 to 8, "
            "widths E and S, and ACT one of relu, relu6, hswish and silu"
        )
    return name


OpName = Annotated[str, AfterValidator(_check_name)]
FixedOpName = Annotated[str, AfterValidator(lambda n: n if n == "maxpool" else _check_name(n))]
