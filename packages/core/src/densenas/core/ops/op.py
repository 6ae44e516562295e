"""An op's name as a record. `str` gives the name back."""

from dataclasses import dataclass

from densenas.core.ops.primitives import Activation


@dataclass(frozen=True)
class Op:
    """What the name leaves out is 0 or empty. `gate` is `se`, or `hse` for MobileNetV3's."""

    kind: str
    start_kernel: int = 0
    kernel: int = 0
    expansion: int = 0
    inner_width: int = 0
    norm: str = ""
    gate: str = ""
    squeezed_width: int = 0
    act: Activation | None = None

    def __str__(self) -> str:
        numbers = {"a": self.start_kernel, "k": self.kernel}
        numbers |= {"t": self.expansion, "e": self.inner_width}
        always = "ak" if self.kind == "uib" else ""
        sizes = (f"{letter}{n}" for letter, n in numbers.items() if n or letter in always)
        gate = f"{self.gate}{self.squeezed_width or ''}"
        return "_".join(filter(None, (self.kind, *sizes, self.norm, gate, self.act)))

    @property
    def family(self) -> str:
        """The ops of one family may share weights, as slices of the largest."""
        # Without an expansion, the depthwise kernels see other channels altogether.
        separable = (self.kind, self.expansion) == ("mbconv", 1)
        return "separable" if separable else self.kind.partition("_")[0]

    @property
    def activation(self) -> Activation:
        return self.act or "relu6"
