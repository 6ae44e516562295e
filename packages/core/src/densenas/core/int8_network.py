"""A torch module that rounds as the INT8 graph does. It finds the ranges, and can be fine-tuned."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from densenas.core.arch import Architecture
from densenas.core.convolution import convolve
from densenas.core.layers import Layer
from densenas.core.network import WEIGHTLESS
from densenas.core.onnx_graph import Floats, folded_weights
from densenas.core.primitives import INPUT, Conv, Linear
from densenas.core.quantization import (
    IMAGES,
    Int8Form,
    Quantization,
    Range,
    gained_nodes,
    grid_for,
    weight_levels,
)

_SAMPLED_VALUES = 8192
_CLIPPINGS = [0.87**step for step in range(16)]
# Below these, an activation gives 0 whatever its input is.
_FLAT_BELOW = {"hswish": -3.0, "hsigmoid": -3.0, "silu": -8.0, "sigmoid": -8.0}
_MOST_EQUALISING = 1024.0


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
    """Norms are folded into the weights. Without `ranges`, it computes in floats."""

    def __init__(self, architecture: Architecture, network: nn.Module, form: Int8Form) -> None:
        super().__init__()
        self.form, self.layers, fold = form, architecture.whole.layers, folded_weights(network)
        self.ranges: dict[str, Range] = {}
        self.floats: frozenset[int] = frozenset()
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

    def _run(self, x: Tensor, at_rounding: Callable[[str, Tensor], Tensor]) -> Tensor:
        x, plan = x if 0 in self.floats else at_rounding(IMAGES, x), self.quantization
        for index, layer in enumerate(self.layers):
            values = {INPUT: x}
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
        return x

    def forward(self, x: Tensor) -> Tensor:
        if not self.ranges:
            return self._run(x, lambda path, values: values)
        return self._run(x, lambda path, values: _rounded(values, self.ranges[path], self.form))

    def _equalise(self, batches: list[Tensor]) -> None:
        """All channels share one grid, so each is scaled to fill it, and scaled back when read."""
        peaks: dict[str, Tensor] = {}

        def note(path: str, x: Tensor) -> Tensor:
            peak = x.abs().amax((0, 2, 3))
            peaks[path] = torch.maximum(peaks.get(path, peak), peak)
            return x

        for batch in batches:
            self._run(batch, note)
        for group in _channel_groups(self.layers, self.form):
            peak = torch.stack([peaks[path] for path in group.values if path in peaks]).amax(0)
            gain = (peak.max().clamp_min(1e-9) / peak).clamp(1, _MOST_EQUALISING)
            # A dense layer's weights share a grid across its inputs, so they take half.
            gain = gain if all(group.readers.values()) else gain.sqrt()
            for weight, bias in map(self._pair, group.writers):
                weight.mul_(gain.view(-1, 1, 1, 1))
                bias.mul_(gain)
            for path in group.gains:
                self._gain(path).mul_(gain.view(-1, 1, 1))
            for path, depthwise in group.readers.items():
                weight = self._pair(path)[0]
                weight.movedim(0 if depthwise else 1, -1).div_(gain)

    @torch.no_grad()
    def calibrate(self, images: Iterable[Tensor]) -> None:
        batches, self.ranges, self.floats = list(images), {}, frozenset()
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


@dataclass
class _ChannelGroup:
    """Values whose channels can only be scaled together. A reader is depthwise or not."""

    values: list[str]
    writers: list[str]
    gains: list[str] = field(default_factory=list)
    readers: dict[str, bool] = field(default_factory=dict)
    scalable: bool = True


def _channel_groups(layers: Sequence[Layer], form: Int8Form) -> list[_ChannelGroup]:
    """The scalable ones: those that pass through nothing but ReLU, sums, gates and pooling."""
    groups, last = {IMAGES: _ChannelGroup([IMAGES], [], scalable=False)}, IMAGES
    for index, layer in enumerate(layers):
        paths = {INPUT: last}
        for node in layer.nodes:
            last = paths[node.name] = f"{index}.{node.name}"
            group, *others = (groups[paths[name]] for name in node.inputs)
            if not isinstance(spec := node.primitive, str):
                group.readers[last] = isinstance(spec, Conv) and spec.depthwise
                groups[last] = _ChannelGroup([last], [last], scalable=isinstance(spec, Conv))
                continue
            if node.name in gained_nodes(layer, form):
                group.scalable, groups[last] = False, _ChannelGroup([last], [], [last])
                continue
            group.scalable &= spec in ("relu", "add", "pool", "maxpool", "multiply")
            group.values.append(last)
            for other in (other for other in others if other is not group and spec == "add"):
                group.values += other.values
                group.writers += other.writers
                group.gains += other.gains
                group.readers |= other.readers
                group.scalable &= other.scalable
            groups |= dict.fromkeys(group.values, group)
    return [group for path, group in groups.items() if group.scalable and path == group.values[0]]
