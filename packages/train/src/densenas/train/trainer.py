"""The steps that train one network, from scratch or from given weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from densenas.core.networks.modules import (
    body_of,
    build_network,
    head_of,
    recompute_norm_statistics,
)
from densenas.core.spaces.architecture import Architecture
from densenas.data.batches.augmentation import resized_batch, roughly_resized_batch, size_at_scale
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.inference import fixed_layers
from densenas.train.engine.optimizer import WeightOptimizer, training_dtype
from densenas.train.records import TrainSettings
from densenas.train.tasks import Task
from densenas.train.teachers.distillation import Answers, FeatureMap, Teacher

_NORM_BATCHES, _FROZEN_NORM_BATCHES, _FEATURE_BATCHES = 32, 8, 16
_FEWEST_NORM_BATCHES = 6


def taught_loss(
    task: Task, settings: TrainSettings, outputs: Tensor, labels: Tensor, answers: Tensor
) -> Tensor:
    """On the labels and on the teacher's outputs, each with its share."""
    on_labels = task.loss(outputs, labels, settings.label_smoothing)
    on_answers = task.divergence(outputs, answers, settings.temperature)
    return (1 - settings.teacher_weight) * on_labels + settings.teacher_weight * on_answers


class _Learner(nn.Module):
    """All that the optimiser holds. It runs the layers that follow the `frozen` ones."""

    def __init__(self, network: nn.Sequential, frozen: int) -> None:
        super().__init__()
        self.network = network
        self.feature_map: FeatureMap | None = None
        # Not a submodule, as `network` holds these weights already.
        self.features: Callable[[Tensor], Tensor] = body_of(network)[frozen:].forward

    def forward(self, maps: Tensor) -> Answers:
        features = self.features(maps)
        mapped = self.feature_map(features) if self.feature_map else None
        return Answers(head_of(self.network)(features), mapped)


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
        loader.ranks.place(self.network)
        count = architecture.layers_down_to(settings.frozen_reduction) if initial else 0
        self._frozen = architecture.body[:count]
        self._run_frozen = self._freeze()
        self._learner = _Learner(self.network, count)
        if teacher and teacher.shows_features and settings.feature_weight:
            self._learner.feature_map = self._feature_map(teacher)
        # A new head is all zeros, so the features are compared.
        dtype = training_dtype(lambda x: self._learner.features(self._maps(x)), loader, settings)
        self._forward: nn.Module = self._learner
        if loader.ranks.size > 1:
            parallel: Any = nn.parallel.DistributedDataParallel
            # torch 2.13 renamed it.
            renamed = "forward_sync_buffers" in inspect.signature(parallel).parameters
            unsynced = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
            self._forward = parallel(self._learner, **unsynced)
        self.optimizer = WeightOptimizer(self._forward, settings, loader.ranks, self._loss, dtype)

    def _as_evaluated(self, batches: int) -> Iterator[Tensor]:
        """Training images for the norms."""
        settings = self.settings
        drawn = self.loader.for_norms(settings.batch_size // settings.accumulate, settings.seed + 1)
        some = islice(drawn, min(batches, max(self.total_steps // 8, _FEWEST_NORM_BATCHES)))
        return (resized_batch(x, self._size_for(x)) for x in some)

    def _size_for(self, images: Tensor) -> list[int]:
        return size_at_scale(images, self.loader.input_size, self._size)

    def _settle_norms(self, layers: nn.Module, batches: Iterator[Tensor]) -> None:
        recompute_norm_statistics(layers, batches)
        self.loader.ranks.average(b for b in layers.buffers() if b.is_floating_point())

    def _freeze(self) -> Callable[[Tensor], Tensor]:
        """Their norms take the statistics of the user's images once, and then stay as they are."""
        if layers := self.network[: len(self._frozen)].requires_grad_(False):
            self._settle_norms(layers, self._as_evaluated(_FROZEN_NORM_BATCHES))
        return fixed_layers(self._frozen, self.network, self.loader.ranks)

    def _maps(self, images: Tensor) -> Tensor:
        """What the layers that learn are given."""
        resize = roughly_resized_batch if self.loader.varies_filters else resized_batch
        maps = self._run_frozen(resize(images, self._size_for(images)))
        return maps.contiguous(memory_format=self.loader.ranks.memory_format)

    @torch.no_grad()
    def _feature_map(self, teacher: Teacher) -> FeatureMap:
        settings = self.settings
        drawn = self.loader.shuffled(settings.batch_size // settings.accumulate, settings.seed + 2)
        pairs = [
            (self._learner.features(self._maps(x)), teacher.answers(x).features)
            for x, _ in islice(drawn, min(_FEATURE_BATCHES, self.total_steps))
        ]
        found = FeatureMap(*map(torch.cat, zip(*pairs, strict=True)))
        self.loader.ranks.average(found.state_dict().values())
        return found

    def _loss(self, images: Tensor, ours: Answers, labels: Tensor) -> Tensor:
        settings, task, feature_map = self.settings, self._task, self._learner.feature_map
        if self._teacher is None:
            return task.loss(ours.outputs, labels, settings.label_smoothing)
        theirs = self._teacher.answers(images)
        loss = taught_loss(task, settings, ours.outputs, labels, theirs.outputs)
        if not feature_map or ours.features is None or theirs.features is None:
            return loss
        return loss + settings.feature_weight * feature_map.loss(ours.features, theirs.features)

    def _answers(self, images: Tensor) -> Answers:
        found: Answers = self._forward(self._maps(images))
        return found

    def steps(self, start: int) -> Iterator[Tensor]:
        settings = self.settings
        batches = self.loader.for_training(
            settings.batch_size, settings.seed, self.total_steps, start
        )
        for step, batch in enumerate(batches, start):
            yield self.optimizer.step(self._answers, batch, settings.lr_at(step, self.total_steps))

    def work_before(self, step: int) -> float:
        return self.loader.work_before(step, self.total_steps)

    def describe(self, seen: dict[str, float]) -> str:
        return f"the training loss is {seen['loss']:.3f}"

    def observe(self) -> dict[str, float]:
        return {}

    def finish(self) -> None:
        """Running statistics lag the weights on a short schedule, and differ between ranks."""
        layout = self.loader.ranks.memory_format
        maps = map(self._run_frozen, self._as_evaluated(_NORM_BATCHES))
        learnt = self.network.eval()[len(self._frozen) :]
        self._settle_norms(learnt, (x.contiguous(memory_format=layout) for x in maps))

    def state_dict(self) -> dict[str, Any]:
        feature_map = self._learner.feature_map
        own = {"feature_map": feature_map.state_dict()} if feature_map else {}
        return {"network": self.network.state_dict(), **own, **self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._run_frozen = fixed_layers(self._frozen, self.network, self.loader.ranks)
        if self._learner.feature_map:
            self._learner.feature_map.load_state_dict(state["feature_map"])
        self.optimizer.load_state_dict(state)
