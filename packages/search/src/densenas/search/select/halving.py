"""Choosing among networks by training them briefly: successive halving (Jamieson et al., 2016)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from densenas.core.memory import keeping_freed_memory
from densenas.core.progress import Progress
from densenas.core.spaces.architecture import Architecture
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.inference import fixed_layers
from densenas.train.records import TrainSettings
from densenas.train.tasks import Task
from densenas.train.tasks.base import Network
from densenas.train.teachers.distillation import Teacher
from densenas.train.trainer import Trainer


@dataclass(frozen=True)
class Entrant:
    """It trains for `steps` in the first round. The higher the `judge` puts it, the better."""

    architecture: Architecture
    loader: RankLoader
    recipe: TrainSettings
    steps: int
    judge: Callable[[Network], float]
    weights: Mapping[str, Tensor] | None = None
    teacher: Teacher | None = None


def halving_work(entrants: int) -> int:
    """That of all rounds, where one entrant's first round is 1."""
    return sum((entrants >> n) << n for n in range(entrants.bit_length() - 1))


def successive_halving(task: Task, entrants: Sequence[Entrant]) -> int:
    """The number of the winner. The better half goes on from its weights, for twice the steps."""
    alive, rounds = dict(enumerate(entrants)), len(entrants).bit_length() - 1
    with (
        keeping_freed_memory(),
        Progress("Training candidates briefly", halving_work(len(alive)), "turns") as bar,
    ):
        for done in range(rounds):
            merits = {}
            for number, entrant in alive.items():
                alive[number], merits[number] = _after_a_round(task, entrant)
                bar.update(2**done)
            better = sorted(alive, key=lambda number: -merits[number])[: len(alive) // 2]
            alive = {number: alive[number] for number in better}
    return next(iter(alive))


def _after_a_round(task: Task, one: Entrant) -> tuple[Entrant, float]:
    """A round is a whole schedule, since a network shows what it can do only at a low rate."""
    recipe = one.recipe.replace(seed=(one.recipe.seed + 1) % 2**32)
    trainer = Trainer(
        task, one.architecture, one.loader, recipe, one.steps, one.weights, one.teacher
    )
    for _ in trainer.steps(0):
        pass
    trainer.finish()
    network = fixed_layers(one.architecture.whole.layers, trainer.network, one.loader.ranks)
    later = replace(one, recipe=recipe, steps=2 * one.steps, weights=trainer.network.state_dict())
    return later, one.judge(network)


def by_scores(
    task: Task, validation: RankLoader, class_names: tuple[str, ...]
) -> Callable[[Network], float]:
    """A judge for networks whose losses cannot be compared, as at different input sizes."""

    def judge(network: Network) -> float:
        scores = task.evaluate(network, validation, class_names)
        return float(sum(getattr(scores, name) for name in scores.COMPARED))

    return judge
