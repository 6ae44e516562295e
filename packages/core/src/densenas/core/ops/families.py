"""Op families. Each is one function from a layer's shape to its primitives.

The torch module, the supernet, the MAC count and the ONNX graph all read these descriptions.
"""

from dataclasses import dataclass, replace

from densenas.core.errors import DensenasError
from densenas.core.ops.primitives import INPUT, Activation, Conv, Node


@dataclass(frozen=True)
class Op:
    """An op's name as a record. `str` gives the name back.

    What the name leaves out is 0 or empty. `gate` is `se`, or `hse` for MobileNetV3's.
    """

    kind: str
    start_kernel: int = 0
    kernel: int = 0
    expansion: int = 0
    inner_width: int = 0
    norm: str = ""
    gate: str = ""
    squeezed_width: int = 0
    act: Activation | None = None
    finest_stride: int = 0
    depth: int = 0
    lateral_widths: tuple[int, ...] = ()

    def __str__(self) -> str:
        numbers = {"a": self.start_kernel, "k": self.kernel}
        numbers |= {"t": self.expansion, "e": self.inner_width}
        numbers |= {"s": self.finest_stride, "d": self.depth}
        always = "ak" if self.kind == "uib" else ""
        sizes = (f"{letter}{n}" for letter, n in numbers.items() if n or letter in always)
        gate = f"{self.gate}{self.squeezed_width or ''}"
        laterals = (f"l{width}" for width in self.lateral_widths)
        return "_".join(filter(None, (self.kind, *sizes, *laterals, self.norm, gate, self.act)))

    @property
    def family(self) -> str:
        """The ops of one family may share weights, as slices of the largest."""
        # Without an expansion, the depthwise kernels see other channels altogether.
        separable = (self.kind, self.expansion) == ("mbconv", 1)
        return "separable" if separable else self.kind.partition("_")[0]

    @property
    def activation(self) -> Activation:
        return self.act or "relu6"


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


def mbconv(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    mid = cin * op.expansion
    nodes = _expand(cin, mid, "relu6") if op.expansion > 1 else []
    nodes += _depthwise(mid, op.kernel, stride, "relu6")
    if op.gate:
        nodes += _squeeze_excite(mid, max(1, cin // 4), "relu", "sigmoid")
    return nodes + _project(cin, mid, cout, stride)


def inverted_residual(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    """Without an inner width, it is depthwise-separable."""
    mid, act = op.inner_width or cin, op.activation
    nodes = _expand(cin, mid, act) if op.inner_width else []
    nodes += _depthwise(mid, op.kernel, stride, act)
    if op.gate == "hse":
        nodes += _squeeze_excite(mid, op.squeezed_width, "relu", "hsigmoid")
    elif op.gate:
        nodes += _squeeze_excite(mid, op.squeezed_width, act, "sigmoid")
    return nodes + _project(cin, mid, cout, stride)


def universal(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    """MobileNetV4's inverted bottleneck. Either depthwise kernel may be 0, which leaves it out."""
    first, kernel, mid, act = op.start_kernel, op.kernel, op.inner_width, op.activation
    if stride > 1 and not (first or kernel):
        raise DensenasError("uib_a0_k0 has no depthwise layer to take a stride. Give it a kernel.")
    nodes = [Node("start", Conv(cin, cin, first, 1 if kernel else stride, cin))] if first else []
    nodes += [*_expand(cin, mid, act), *(_depthwise(mid, kernel, stride, act) if kernel else [])]
    return nodes + _project(cin, mid, cout, stride)


def fused(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    mid = op.inner_width or cin * op.expansion
    nodes = [Node("expand", Conv(cin, mid, op.kernel, stride)), Node("act", op.activation)]
    return nodes + _project(cin, mid, cout, stride)


def _with_shortcut(branch: list[Node], cin: int, cout: int, stride: int) -> list[Node]:
    projected = cin != cout or stride != 1
    shortcut = [Node("shortcut", Conv(cin, cout, 1, stride), (INPUT,))] if projected else []
    total = Node("sum", "add", (branch[-1].name, "shortcut" if projected else INPUT))
    return [*branch, *shortcut, total, Node("sum_act", "relu")]


def basic_block(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    mid = op.inner_width or cout
    branch = [
        Node("first", Conv(cin, mid, 3, stride)),
        Node("act", "relu"),
        Node("second", Conv(mid, cout, 3, ends_branch=True)),
    ]
    return _with_shortcut(branch, cin, cout, stride)


def bottle_neck(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    mid = op.inner_width or max(1, cout // 4)
    branch = [
        Node("reduce", Conv(cin, mid)),
        Node("reduce_act", "relu"),
        Node("conv", Conv(mid, mid, 3, stride)),
        Node("act", "relu"),
        Node("restore", Conv(mid, cout, ends_branch=True)),
    ]
    return _with_shortcut(branch, cin, cout, stride)


def conv(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    return [Node("conv", Conv(cin, cout, op.kernel, stride)), Node("act", op.activation)]


def residual(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    """One convolution. It is added to its input wherever the two have the same shape."""
    branch = _close("conv", Conv(cin, cout, op.kernel, stride), cin == cout and stride == 1)
    return [*branch, Node("act", "relu")]


def maxpool(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    if (cout, stride) != (cin, 2):
        raise DensenasError("maxpool keeps its input's width, and has stride 2. Correct its layer.")
    return [Node("pool", "maxpool")]


def frame(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    return [Node("conv", Conv(cin, cout, op.kernel, stride, cin)), Node("act", "relu")]


def tail(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    """A convolution and pooling. With an inner width, a head follows the pooling."""
    mid, act = op.inner_width, op.activation
    nodes = [Node("conv", Conv(cin, mid or cout)), Node("act", act), Node("pool", "pool")]
    head = [Node("head", Conv(mid, cout, norm=bool(op.norm))), Node("head_act", act)]
    return nodes + (head if mid else [])
