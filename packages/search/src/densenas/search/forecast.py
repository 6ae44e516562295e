"""How long a run's stages will take, from one timed step of training."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from densenas.core.memory import keeping_freed_memory
from densenas.core.networks.modules import build_network
from densenas.core.spaces.architecture import Architecture
from densenas.search.settings import SearchSettings
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.recipe import Recipe
from densenas.train.records import TrainSettings
from densenas.train.run import Run

Latency = Callable[[Architecture], float]
TABLE, TRAINING, CLOSING = "Measuring the table", "Training the winner", "Scoring and export"
_TIMED_BATCH = 8
# Scoring an image in all of its ways takes about as long as training on it.
_CLOSING_S, _SCORED_BESIDE = 10.0, 1000


@dataclass(frozen=True)
class Recipes:
    """As they were given."""

    searching: SearchSettings = field(default_factory=SearchSettings)
    training: TrainSettings = field(default_factory=TrainSettings)

    @property
    def have_a_length(self) -> bool:
        return self.searching.has_a_length or self.training.has_a_length


@dataclass(frozen=True)
class Pacing:
    """How a run that was given no length keeps to the time that it is `allowed_s`.

    `full_s` and `full_training_s` are the whole run and the winner's training at their usual
    lengths. If that is too long, the search has `shortened` settings.
    """

    allowed_s: float
    full_s: float
    full_training_s: float
    shortened: SearchSettings | None = None


@dataclass(frozen=True)
class Forecast:
    """The stages in order. A time limit stretches or shortens the `elastic` ones.

    If it leaves those less than `fewest_share` of their time, nothing is searched.
    """

    stages_s: dict[str, float]
    elastic: tuple[str, ...]
    fewest_share: float
    pacing: Pacing | None = None

    @property
    def full_s(self) -> float:
        return self.pacing.full_s if self.pacing else self.total_s

    @property
    def total_s(self) -> float:
        return sum(self.stages_s.values())

    def needs_s(self, share: float) -> float:
        """With that share of its trainings' usual steps."""
        fixed_s = self.at_share(0).total_s
        return fixed_s + share * (self.full_s - fixed_s)

    def after(self, stage: str, seconds: float) -> "Forecast":
        pacing = self.pacing and replace(self.pacing, full_s=self.full_s + seconds)
        return replace(self, stages_s={stage: seconds, **self.stages_s}, pacing=pacing)

    def at_share(self, share: float) -> "Forecast":
        """With that share of the steps of its trainings."""
        scaled_s = {stage: share * self.stages_s[stage] for stage in self.elastic}
        return replace(self, stages_s=self.stages_s | scaled_s)


def step_s_per_image(network: Architecture, ranks: Distributed) -> float:
    """Forward and backward through all of its layers."""
    with torch.random.fork_rng(devices=[]):
        module = ranks.place(build_network(network))
    images = torch.ones(_TIMED_BATCH, *network.input_shape, device=ranks.device)
    times_s = []
    with keeping_freed_memory():  # As a training does.
        for _ in range(3):  # The first step chooses kernels.
            began_s = time.perf_counter()
            (loss := module(images.contiguous(memory_format=ranks.memory_format)).sum()).backward()
            float(loss.detach())  # This waits for a GPU.
            times_s.append(time.perf_counter() - began_s)
    return min(times_s) / (_TIMED_BATCH * ranks.size)


def images_seen(recipe: Recipe, images: float) -> int:
    """By a whole schedule on that many training images."""
    return recipe.batch_size * recipe.total_steps(max(1, int(images) // recipe.batch_size))


def closing_s(run: Run, step_s: float) -> float:
    return _CLOSING_S + 0.7 * step_s * (
        len(run.data.test) + min(len(run.data.test), _SCORED_BESIDE)
    )
