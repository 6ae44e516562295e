"""A torch module that rounds as the INT8 graph does. It finds the ranges, and can be fine-tuned."""

from collections.abc import Callable, Iterable, Sequence
from itertools import starmap

import torch
from torch import Tensor, nn

from densenas.core.graphs.quantization import (
    IMAGES,
    Int8Form,
    Quantization,
    Range,
    float_layers,
    gained_nodes,
    grid_for,
    weight_levels,
)
from densenas.core.graphs.weights import Floats
from densenas.core.networks.convolution import convolve
from densenas.core.networks.folding import folded_weights
from densenas.core.networks.modules import WEIGHTLESS, Watch
from densenas.core.networks.novelty import Novelty
from densenas.core.ops.channels import TiedChannels, tied_channels
from densenas.core.ops.layers import Laterals, Layer
from densenas.core.ops.primitives import Conv, Linear, Node, Primitive
from densenas.core.sources.model_header import OperatingPoint
from densenas.core.spaces.architecture import Architecture

_SAMPLED_VALUES = 8192
_CLIPPINGS = [0.87**step for step in range(16)]
# Below these, an activation gives 0 whatever its input is.
_FLAT_BELOW = {"hswish": -3.0, "hsigmoid": -3.0, "silu": -8.0, "sigmoid": -8.0}
_MOST_EQUALISING = 1024.0
_KEEPING_SCALE = ("relu", "add", "pool", "maxpool", "multiply", "merge")


def _rounded(x: Tensor, values: Range, form: Int8Form) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, *grid_for(values, form))


def _best_range(sample: Tensor, form: Int8Form) -> Range:
    """The one with the least squared error: clipping a few values makes the steps finer."""
    low, high = float(sample.min()), float(sample.max())

    def error(values: Range) -> float:
        return float((_rounded(sample, values, form) - sample).square().sum())

    high = min(((low, high * share) for share in _CLIPPINGS), key=error)[1]
    return min(((low * share, high) for share in _CLIPPINGS), key=error)


class Int8Network(nn.Module):
    """Norms are folded into the weights. Without `ranges`, it computes in floats.

    Calibration scales its channels, so it needs a `novelty` of its own. Rounding moves its scores,
    so a limit on misses needs an `operating_point` of its own too.
    """

    def __init__(self, architecture: Architecture, network: nn.Module, form: Int8Form) -> None:
        super().__init__()
        self.form, self.layers, fold = form, architecture.whole.layers, folded_weights(network)
        self.ranges: dict[str, Range] = {}
        self.floats = float_layers(self.layers, form)
        self.novelty: Novelty | None = None
        self.operating_point: OperatingPoint | None = None
        for index, layer in enumerate(self.layers):
            for node in layer.nodes:
                if not isinstance(node.primitive, str):
                    pair = map(torch.tensor, fold(f"{index}.{node.name}", node.primitive))
                    self.add_module(f"{index}-{node.name}", nn.ParameterList(pair))
            for name, channels in gained_nodes(layer, form).items():
                self.register_buffer(f"{index}-{name}", torch.ones(channels, 1, 1))

    def _gain(self, path: str) -> Tensor:
        return self.get_buffer(path.replace(".", "-"))

    def _pair(self, path: str) -> list[nn.Parameter]:
        return list(self.get_submodule(path.replace(".", "-")).parameters())

    def weights(self, path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
        weight, bias = (each.detach().cpu().contiguous().numpy() for each in self._pair(path))
        return weight, bias

    @property
    def quantization(self) -> Quantization:
        return Quantization(
            self.form,
            self.ranges.__getitem__,
            self.floats,
            lambda path: self._gain(path).cpu().numpy(),
            self._read_later,
        )

    @property
    def _read_later(self) -> frozenset[int]:
        laterals = Laterals[int]()
        read = [laterals.read_by(layer, index - 1) for index, layer in enumerate(self.layers)]
        return frozenset(
            n for index, own in enumerate(read) if index not in self.floats for n in own
        )

    def _weighted(self, path: str, spec: Conv | Linear, x: Tensor) -> Tensor:
        weight: Tensor
        weight, bias = self._pair(path)
        if self.ranges and int(path.partition(".")[0]) not in self.floats:
            largest = weight.detach().abs().amax(tuple(range(1, weight.dim())), keepdim=True)
            scale = largest.clamp_min(1e-12) / weight_levels(self.form)
            weight = weight + ((weight / scale).round() * scale - weight).detach()
        if isinstance(spec, Linear):
            return nn.functional.linear(x.flatten(1), weight, bias)
        return convolve(x, weight, None, spec.stride, spec.groups) + bias.view(-1, 1, 1)

    def _run(
        self, x: Tensor, at_rounding: Callable[[str, Tensor], Tensor], watch: Watch | None = None
    ) -> Tensor:
        x, plan = x if 0 in self.floats else at_rounding(IMAGES, x), self.quantization
        laterals = Laterals[Tensor]()
        for index, layer in enumerate(self.layers):
            values = laterals.inputs(layer, x)
            for node in layer.nodes:
                path, inputs = f"{index}.{node.name}", [values[name] for name in node.inputs]
                if isinstance(spec := node.primitive, str):
                    x = WEIGHTLESS[spec](*inputs)
                else:
                    x = self._weighted(path, spec, inputs[0])
                if node.name in gained_nodes(layer, self.form):
                    x = x * self._gain(path)
                if plan.rounds(index, layer, node.name):
                    x = at_rounding(path, x)
                values[node.name] = x
            if watch:
                watch(index, x)
        return x

    def forward(self, x: Tensor, watch: Watch | None = None) -> Tensor:
        def rounded(path: str, values: Tensor) -> Tensor:
            return _rounded(values, self.ranges[path], self.form) if self.ranges else values

        return self._run(x, rounded, watch)

    def _equalise(self, batches: list[Tensor]) -> None:
        """All channels share one grid, so each is scaled to fill it, and scaled back when read."""
        peaks: dict[str, Tensor] = {}

        def note(path: str, x: Tensor) -> Tensor:
            peak = x.abs().amax((0, 2, 3))
            peaks[path] = torch.maximum(peaks.get(path, peak), peak)
            return x

        for batch in batches:
            self._run(batch, note)
        for tied in _scalable_channels(self.layers, self.form):
            peak = torch.stack([peaks[path] for path in tied.values if path in peaks]).amax(0)
            gain = (peak.max().clamp_min(1e-9) / peak).clamp(1, _MOST_EQUALISING)
            readers = {p: isinstance(s, Conv) and s.depthwise for p, s in tied.readers.items()}
            # A dense layer's weights share a grid across its inputs, so they take half.
            gain = gain if all(readers.values()) else gain.sqrt()
            for weight, bias in map(self._pair, tied.writers):
                weight.mul_(gain.view(-1, 1, 1, 1))
                bias.mul_(gain)
            for name, values in self.named_buffers():
                if name.replace("-", ".") in tied.values:
                    values.mul_(gain.view(-1, 1, 1))
            for path, depthwise in readers.items():
                self._pair(path)[0].movedim(0 if depthwise else 1, -1).div_(gain)

    @torch.no_grad()
    def calibrate(self, images: Iterable[Tensor]) -> None:
        batches, self.ranges, self.floats = list(images), {}, float_layers(self.layers, self.form)
        self._equalise(batches)
        samples: dict[str, list[Tensor]] = {}
        generator = torch.Generator().manual_seed(0)

        def note(path: str, x: Tensor) -> Tensor:
            flat = x.permute(0, 2, 3, 1).flatten()
            picks = torch.randint(len(flat), (_SAMPLED_VALUES,), generator=generator)
            samples.setdefault(path, []).append(flat[picks.to(x.device)].cpu())
            return x

        for batch in batches:
            self._run(batch, note)
        floors = {
            f"{index}.{node.inputs[0]}": _FLAT_BELOW[node.primitive]
            for index, layer in enumerate(self.layers)
            for node in layer.nodes
            if isinstance(node.primitive, str) and node.primitive in _FLAT_BELOW
        }
        self.ranges = {
            path: _best_range(torch.cat(parts).clamp_min(floors.get(path, -torch.inf)), self.form)
            for path, parts in samples.items()
        }


def _scalable_channels(layers: Sequence[Layer], form: Int8Form) -> list[TiedChannels]:
    """Those that pass through nothing but ReLU, sums, gates and pooling, or begin at a gain."""
    gains = {f"{n}.{name}" for n, layer in enumerate(layers) for name in gained_nodes(layer, form)}

    def ties(layer: Layer, node: Node) -> Sequence[str]:
        if not isinstance(node.primitive, str) or node.name in gained_nodes(layer, form):
            return ()
        return node.inputs if node.primitive in ("add", "merge") else node.inputs[:1]

    def keeps_scale(path: str, spec: Primitive | None) -> bool:
        return path in gains or isinstance(spec, Conv) or spec in _KEEPING_SCALE

    return [
        tied
        for tied in tied_channels(layers, ties)
        if all(starmap(keeps_scale, tied.values.items()))
        and tied.readers
        and not gains & tied.readers.keys()
    ]
