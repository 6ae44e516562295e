"""What each family's reader fills in: our layers, and where each node's tensors are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from densenas.core.errors import DensenasError
from densenas.core.spaces.architecture import Architecture, Block

# A node's name: the prefix of its convolution, and that of its norm or None.
Sources = Mapping[str, tuple[str, str | None]]


class MissingTensorError(DensenasError):
    """The weights are not those of the architecture that is being read."""


@dataclass
class LayerList:
    """Layers are added in running order. Widths and kernels come from the tensors' `shapes`."""

    name: str
    shapes: Mapping[str, list[int]]
    fixed: list[dict[str, object]] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    tail: dict[str, object] = field(default_factory=dict)
    sources: list[Sources] = field(default_factory=list)

    def architecture(self, **rest: object) -> Architecture:
        body = {"fixed": self.fixed, "blocks": self.blocks, **self.tail}
        return Architecture.parse(body | rest, self.name)

    def shape(self, tensor: str) -> list[int]:
        if tensor not in self.shapes:
            raise MissingTensorError(
                f"{self.name} lacks the tensor '{tensor}', which its architecture needs. Fetch it "
                "again, or check that config.json belongs to these weights."
            )
        return self.shapes[tensor]

    def width(self, conv: str) -> int:
        return self.shape(f"{conv}.weight")[0]

    def kernel(self, conv: str) -> int:
        return self.shape(f"{conv}.weight")[-1]

    def add_stem(self, conv: str, norm: str, act: str) -> None:
        op = f"conv_k{self.kernel(conv)}_{act}"
        self.fixed.append({"op": op, "width": self.width(conv), "stride": 2})
        self.sources.append({"conv": (conv, norm)})

    def add(self, op: str, last_conv: str, stride: int, sources: Sources) -> None:
        """A layer that keeps its input's shape joins the block before it."""
        width = self.width(last_conv)
        if self.blocks and stride == 1 and width == self.blocks[-1].width:
            self.blocks[-1] = self.blocks[-1].replace(ops=(*self.blocks[-1].ops, op))
        else:
            block = Block.parse({"width": width, "stride": stride, "ops": [op]}, self.name)
            self.blocks.append(block)
        self.sources.append(sources)

    def close(self, op: str, width: int | None, sources: Sources, classifier: str) -> None:
        self.tail = {"tail_op": op, "tail_width": width, "classes": self.width(classifier)}
        self.sources += [sources, {"linear": (classifier, None)}]

    def add_inverted(
        self, at: str, stride: int, act: str, gate: str = "", expands: bool = True
    ) -> None:
        """MobileNetV2's block, as later families keep it too. `gate` is '', 'se' or 'hse'."""
        last = f"{at}.conv_pwl" if expands else f"{at}.conv_pw"
        convs = {"expand": f"{at}.conv_pw"} if expands else {}
        convs |= {"depthwise": f"{at}.conv_dw", "project": last}
        sources: dict[str, tuple[str, str | None]] = {
            node: (conv, f"{at}.bn{number}") for number, (node, conv) in enumerate(convs.items(), 1)
        }
        op = f"{'ir' if expands else 'ds'}_k{self.kernel(convs['depthwise'])}"
        op += f"_e{self.width(convs['expand'])}" if expands else ""
        if gate:
            op += f"_{gate}{self.width(f'{at}.se.conv_reduce')}"
            for part in ("reduce", "expand"):
                sources[f"se_{part}"] = f"{at}.se.conv_{part}", None
        self.add(f"{op}_{act}", last, stride, sources)

    def close_with_head(self, at: str, act: str, norm: str | None) -> None:
        """As MobileNetV3 and V4 end: a convolution, pooling, and a wide layer on the result."""
        if "conv_head.weight" not in self.shapes:  # A user's own classifier has replaced it.
            conv = f"{at}.conv"
            self.close(f"tail_{act}", self.width(conv), {"conv": (conv, f"{at}.bn1")}, "classifier")
            return
        op = f"tail_e{self.width(f'{at}.conv')}{'_norm' if norm else ''}_{act}"
        sources = {"conv": (f"{at}.conv", f"{at}.bn1"), "head": ("conv_head", norm)}
        self.close(op, self.width("conv_head"), sources, "classifier")
