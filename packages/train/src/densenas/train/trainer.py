"""The steps that train one network, from scratch or from given weights."""

import inspect
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from densenas.core.networks.modules import (
    body_of,
    build_network,
    recompute_norm_statistics,
)
from densenas.core.spaces.architecture import Architecture
from densenas.data.augmentation import resized_batch, roughly_resized_batch
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.optimizer import WeightOptimizer, training_dtype
from densenas.train.records import TrainSettings
from densenas.train.tasks import Task
from densenas.train.teachers.distillation import Teacher

_NORM_BATCHES = 32


class Trainer:
    def __init__(
        self,
        task: Task,
        architecture: Architecture,
        loader: RankLoader,
        settings: TrainSettings,
        total_steps: int,
        initial: Mapping[str, Tensor] | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        """With a `teacher`, the loader's images may be larger than the network's input."""
        self._task, self._teacher, self._size = task, teacher, architecture.input_size
        self.loader, self.settings, self.total_steps = loader, settings, total_steps
        self.steps_per_epoch = loader.steps_per_epoch(settings.batch_size)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = build_network(architecture)
        self.network.load_state_dict(initial or {}, strict=False)
        strides = (layer.stride for layer in architecture.trunk)
        frozen = sum(
            reduction <= settings.frozen_reduction for reduction in accumulate(strides, mul)
        )
        self.network[: frozen if initial else 0].requires_grad_(False)
        loader.ranks.place(self.network)
        # A new head is all zeros, so the features are compared.
        dtype = training_dtype(
            lambda x: body_of(self.network)(resized_batch(x, self._size)), loader, settings
        )
        self._forward: nn.Module = self.network
        if loader.ranks.size > 1:
            parallel: Any = nn.parallel.DistributedDataParallel
            # torch 2.13 renamed it.
            renamed = "forward_sync_buffers" in inspect.signature(parallel).parameters
            unsynced = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            self._forward = parallel(self.network, **unsynced)
        self.optimizer = WeightOptimizer(self._forward, settings, loader.ranks, self._loss, dtype)

    def _loss(self, images: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
        settings, task = self.settings, self._task
        on_labels = task.loss(outputs, labels, settings.label_smoothing)
        if self._teacher is None:
            return on_labels
        on_answers = task.divergence(outputs, self._teacher.answers(images), settings.temperature)
        return (1 - settings.teacher_weight) * on_labels + settings.teacher_weight * on_answers

    def _logits(self, images: Tensor) -> Tensor:
        resize = roughly_resized_batch if self.loader.varies_filters else resized_batch
        logits: Tensor = self._forward(resize(images, self._size))
        return logits

    def steps(self, start: int) -> Iterator[Tensor]:
        settings = self.settings
        for step, batch in enumerate(
            self.loader.shuffled(settings.batch_size, settings.seed, start), start
        ):
            yield self.optimizer.step(self._logits, batch, settings.lr_at(step, self.total_steps))

    def work_before(self, step: int) -> float:
        return step

    def describe(self, seen: dict[str, float]) -> str:
        return f"the training loss is {seen['loss']:.3f}"

    def observe(self) -> dict[str, float]:
        return {}

    def finish(self) -> None:
        """Running statistics lag the weights on a short schedule, and differ between ranks.

        They must also be those of whole frames, if that is what the network will see.
        """
        settings = self.settings
        batches = self.loader.shuffled(
            settings.batch_size // settings.accumulate,
            settings.seed + 1,
            crops=not self.loader.augment.whole_frame,
        )
        count = min(_NORM_BATCHES, self.total_steps)
        recompute_norm_statistics(
            self.network, (resized_batch(x, self._size) for x, _ in islice(batches, count))
        )
        self.loader.ranks.average(b for b in self.network.buffers() if b.is_floating_point())

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), **self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state)
