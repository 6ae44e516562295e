"""Eager torch, in inference mode."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from densenas.core.errors import DensenasError, UnavailableError
from densenas.core.graphs.weights import Floats
from densenas.core.memory import keeping_freed_memory
from densenas.core.networks.devices import (
    FORMATS,
    float32_math,
    quickest_format,
    torch_problem,
)
from densenas.core.networks.modules import LayerModule, build_layers, to_device
from densenas.core.networks.novelty import Novelty, WithNovelty
from densenas.core.networks.picking import PickBoxes
from densenas.core.ops.layers import Laterals, Segment
from densenas.latency.timing.gpu.streams import device_errors
from densenas.latency.timing.gpu.torch_stream import TorchStream
from densenas.latency.timing.nodes import NodeTime
from densenas.latency.timing.runner import Runner, timing_input
from densenas.latency.timing.runtime import Runtime, RuntimeSettings


class TorchRuntime(Runtime):
    def __init__(self, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        self.stream: TorchStream | None = None
        if self.card:
            if problem := torch_problem(self.card.index):
                raise UnavailableError(problem)
            self.stream = self.resources.enter_context(TorchStream(self.card.index))
            self.resources.enter_context(float32_math(tf32=settings.precision == "tf32"))
        self._keeps_memory = not self.card and self.resources.enter_context(keeping_freed_memory())
        self.resources.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(settings.threads)
        self._device = self.stream.device if self.stream else torch.device("cpu")
        self._dtype = torch.float16 if settings.precision == "fp16" else torch.float32
        with device_errors():
            self._format = settings.layout or quickest_format(
                self._device, self._dtype, min(settings.batch_size, 32), False
            )

    def describe(self) -> tuple[dict[str, str], dict[str, bool | int | str]]:
        versions = {"torch": str(torch.__version__)}
        options: dict[str, bool | int | str] = {"layout": self._format}
        if self.card:
            versions["cudnn"] = str(torch.backends.cudnn.version())
            options["cudnn_benchmark"] = True
        else:
            options["keeps_freed_memory"] = self._keeps_memory
        return versions, options

    def load(self, graph: bytes | Path, for_timing: bool) -> Runner:
        raise DensenasError(
            "The torch backend cannot run ONNX files. Use a table or --backend of onnxruntime "
            "or tensorrt."
        )

    def profile_layers(self, segment: Segment, frames: int, period_s: float) -> list[NodeTime]:
        """Eager torch runs one layer after another, so each is simply timed in its turn."""
        runner = _LayerRunner(
            *self._placed(replace(segment, novelty=False)), self.stream, graphs=False
        )
        return self._profiled(runner, lambda: runner.nodes, frames, period_s)

    def load_layers(self, segment: Segment) -> Runner:
        with device_errors():
            return _TorchRunner(*self._placed(segment), self.stream, self.settings.cuda_graphs)

    def _placed(self, segment: Segment) -> tuple[nn.Module, torch.Tensor]:
        with torch.random.fork_rng(devices=[]):
            layers = build_layers(segment.layers).eval().requires_grad_(False)
        if segment.picks_boxes:
            layers[-1] = nn.Sequential(layers[-1], PickBoxes())
        for norm in layers.modules():
            if isinstance(norm, nn.BatchNorm2d):
                # Activations must not fade into denormals, which are slow.
                nn.init.ones_(norm.weight)
                nn.init.constant_(norm.bias, 0.1)
        module = (
            WithNovelty(layers, segment, Novelty.random(segment)) if segment.novelty else layers
        )
        images = timing_input((self.settings.batch_size, *segment.input))
        with device_errors():
            memory_format = FORMATS[self._format]
            to_device(module.to(self._dtype), self._device, memory_format)
            placed = torch.from_numpy(images).to(
                self._device, self._dtype, memory_format=memory_format
            )
            return module, placed


class _TorchRunner(Runner):
    def __init__(
        self, module: nn.Module, images: torch.Tensor, stream: TorchStream | None, graphs: bool
    ) -> None:
        self._module, self._images, self._stream = module, images, stream
        self._replay = stream.capture(self._forward) if stream and graphs else None

    @torch.inference_mode()
    def _forward(self) -> tuple[torch.Tensor, ...]:
        found = self._module(self._images)
        return found if isinstance(found, tuple) else (found,)

    def _time_ms(self, work: Callable[[], object]) -> float:
        if self._stream:
            with device_errors():
                return self._stream.time_ms(work)
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e3

    def time_ms(self) -> float:
        return self._time_ms(self._replay or self._forward)

    def outputs(self, images: Floats) -> list[Floats]:
        self._images.copy_(torch.from_numpy(images))
        return [each.float().cpu().numpy() for each in self._forward()]


class _LayerRunner(_TorchRunner):
    nodes: list[NodeTime]

    @torch.inference_mode()
    def time_ms(self) -> float:
        maps, self.nodes, laterals = [self._images], [], Laterals[torch.Tensor]()
        for index, layer in enumerate(self._module.children()):
            more = laterals.read_by(layer.layer, maps[0]) if isinstance(layer, LayerModule) else []
            ms = self._time_ms(lambda: maps.append(layer(maps.pop(), *more)))  # noqa: B023
            self.nodes.append(NodeTime(f"{index}.layer", "", ms))
        return sum(node.ms for node in self.nodes)
