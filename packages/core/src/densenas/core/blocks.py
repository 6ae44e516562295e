"""Op families. Each is one function from a layer's shape to its primitives.

The torch module, the supernet, the MAC count and the ONNX graph all read these descriptions.
The keyword arguments come from an op's name: kernels `k` and `a`, expansion `t`, inner width `e`,
squeezed width `se` and activation `act`.
"""

from dataclasses import replace

from densenas.core.errors import DensenasError
from densenas.core.primitives import INPUT, Activation, Conv, Node


def _close(name: str, conv: Conv, residual: bool) -> list[Node]:
    last = Node(name, replace(conv, ends_branch=residual))
    return [last, Node("sum", "add", (name, INPUT))] if residual else [last]


def _project(cin: int, mid: int, cout: int, stride: int) -> list[Node]:
    return _close("project", Conv(mid, cout), cin == cout and stride == 1)


def _squeeze_excite(channels: int, squeezed: int, act: Activation, gate: Activation) -> list[Node]:
    return [
        Node("se_pool", "pool"),
        Node("se_reduce", Conv(channels, squeezed, norm=False)),
        Node("se_act", act),
        Node("se_expand", Conv(squeezed, channels, norm=False)),
        Node("se_gate", gate),
        Node("se_scale", "multiply", ("act", "se_gate")),
    ]


def _expand(cin: int, mid: int, act: Activation) -> list[Node]:
    return [Node("expand", Conv(cin, mid)), Node("expand_act", act)]


def _depthwise(channels: int, kernel: int, stride: int, act: Activation) -> list[Node]:
    return [Node("depthwise", Conv(channels, channels, kernel, stride, channels)), Node("act", act)]


def mbconv(cin: int, cout: int, stride: int, *, k: int, t: int, se: str = "") -> list[Node]:
    mid = cin * t
    nodes = [*(_expand(cin, mid, "relu6") if t > 1 else []), *_depthwise(mid, k, stride, "relu6")]
    if se:
        nodes += _squeeze_excite(mid, max(1, cin // 4), "relu", "sigmoid")
    return nodes + _project(cin, mid, cout, stride)


def inverted_residual(
    cin: int,
    cout: int,
    stride: int,
    *,
    k: int,
    act: Activation,
    e: int = 0,
    se: int = 0,
    hard: str = "",
) -> list[Node]:
    """Without `e` it is depthwise-separable. A `hard` gate is MobileNetV3's."""
    mid = e or cin
    nodes = [*(_expand(cin, mid, act) if e else []), *_depthwise(mid, k, stride, act)]
    if se:
        nodes += _squeeze_excite(
            mid, se, "relu" if hard else act, "hsigmoid" if hard else "sigmoid"
        )
    return nodes + _project(cin, mid, cout, stride)


def universal(
    cin: int, cout: int, stride: int, *, a: int, k: int, e: int, act: Activation
) -> list[Node]:
    """MobileNetV4's inverted bottleneck. Either depthwise kernel may be 0, which leaves it out."""
    if stride > 1 and not (a or k):
        raise DensenasError("uib_a0_k0 has no depthwise layer to take a stride. Give it a kernel.")
    nodes = [Node("start", Conv(cin, cin, a, 1 if k else stride, cin))] if a else []
    nodes += [*_expand(cin, e, act), *(_depthwise(e, k, stride, act) if k else [])]
    return nodes + _project(cin, e, cout, stride)


def fused(
    cin: int, cout: int, stride: int, *, k: int, t: int = 1, e: int = 0, act: Activation = "relu6"
) -> list[Node]:
    mid = e or cin * t
    nodes = [Node("expand", Conv(cin, mid, k, stride)), Node("act", act)]
    return nodes + _project(cin, mid, cout, stride)


def _with_shortcut(branch: list[Node], cin: int, cout: int, stride: int) -> list[Node]:
    projected = cin != cout or stride != 1
    shortcut = [Node("shortcut", Conv(cin, cout, 1, stride), (INPUT,))] if projected else []
    total = Node("sum", "add", (branch[-1].name, "shortcut" if projected else INPUT))
    return [*branch, *shortcut, total, Node("sum_act", "relu")]


def basic_block(cin: int, cout: int, stride: int, *, e: int = 0) -> list[Node]:
    mid = e or cout
    branch = [
        Node("first", Conv(cin, mid, 3, stride)),
        Node("act", "relu"),
        Node("second", Conv(mid, cout, 3, ends_branch=True)),
    ]
    return _with_shortcut(branch, cin, cout, stride)


def bottle_neck(cin: int, cout: int, stride: int, *, e: int = 0) -> list[Node]:
    mid = e or max(1, cout // 4)
    branch = [
        Node("reduce", Conv(cin, mid)),
        Node("reduce_act", "relu"),
        Node("conv", Conv(mid, mid, 3, stride)),
        Node("act", "relu"),
        Node("restore", Conv(mid, cout, ends_branch=True)),
    ]
    return _with_shortcut(branch, cin, cout, stride)


def conv(cin: int, cout: int, stride: int, *, k: int, act: Activation = "relu6") -> list[Node]:
    return [Node("conv", Conv(cin, cout, k, stride)), Node("act", act)]


def maxpool(cin: int, cout: int, stride: int) -> list[Node]:
    if (cout, stride) != (cin, 2):
        raise DensenasError("maxpool keeps its input's width, and has stride 2. Correct its layer.")
    return [Node("pool", "maxpool")]


def frame(cin: int, cout: int, stride: int, *, k: int) -> list[Node]:
    return [Node("conv", Conv(cin, cout, k, stride, cin)), Node("act", "relu")]


def tail(
    cin: int, cout: int, stride: int, *, act: Activation = "relu6", e: int = 0, norm: str = ""
) -> list[Node]:
    """A convolution and pooling. With `e` that is `e` wide, and a head follows the pooling."""
    nodes = [Node("conv", Conv(cin, e or cout)), Node("act", act), Node("pool", "pool")]
    head = [Node("head", Conv(e, cout, norm=bool(norm))), Node("head_act", act)]
    return nodes + (head if e else [])
