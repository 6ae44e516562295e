"""The best part at a few budgets. It shows what speed costs, and any other budget goes by it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from densenas.core.spaces.encoding import Choice
from densenas.search.prune.trials import Trials
from densenas.search.records import Rung
from densenas.search.select.cost_model import CostModel
from densenas.search.select.ranking import Ranker
from densenas.train.tasks.results import Scores

# A winner leaves about this much of its budget for headroom.
_USED_SHARE = 0.93
_LOWER_RUNGS, _MOST_RUNGS = 2, 6
# The input sizes that get a short training: at the search's own budget, and at the others.
_SIZES, _LOWER_SIZES = 3, 2
# A rung speaks for the budgets within this ratio of its own.
_REACH = 1.5


def _budgets(cost_model: CostModel, target: tuple[float, float]) -> list[float]:
    """The target and its halves, down to the low end of a range."""
    paced = cost_model.table if cost_model.table and cost_model.table.pace else None
    low, high = ((1 - paced.headroom if paced else _USED_SHARE) * end for end in target)
    top = max(min(high, 1.001 * cost_model.highest), min(1.001 * cost_model.lowest, target[1]))
    halves = (high / 2**count for count in range(1, 32))
    lower = [each for each in halves if 1.05 * cost_model.lowest <= each <= 0.8 * top]
    wanted = [each for n, each in enumerate(lower) if n < _LOWER_RUNGS or _REACH * each > low]
    return [top, *wanted][:_MOST_RUNGS]


def build_ladder(trials: Trials, within: Callable[[float], list[Choice]]) -> tuple[Rung, ...]:
    """`within` gives the candidates for a budget."""
    cost_model, target = trials.problem.cost_model, trials.problem.target
    if target is None:
        return ()
    budgets = _budgets(cost_model, target)
    groups = [
        trials.finalists(within(budget), _LOWER_SIZES if lower else _SIZES)
        for lower, budget in enumerate(budgets)
    ]
    return tuple(
        Rung(
            budget=budget,
            cost=cost_model.of(best.choice),
            edges=best.choice.edges,
            ops=best.choice.ops,
            input_size=cost_model.encoding.architecture(best.choice).input_size,
            steps=trials.steps,
            **best.scores.keyed(),
            images=best.scores.images,
            losses=best.losses,
        )
        for budget, best in zip(budgets, trials.best_of_each(groups), strict=True)
    )


@dataclass
class LadderRanker:
    """It takes the route of the nearest rung. Only a budget that is far from all is ranked anew."""

    ladder: Sequence[Rung]
    trials: Trials
    by_loss: Ranker

    def _nearest(self, cost: float) -> Rung | None:
        def distance(rung: Rung) -> float:
            # On another device's table, its budget moves with its cost.
            now = self.trials.problem.cost_model.of(Choice(rung.edges, rung.ops))
            return abs(math.log(cost * rung.cost / (rung.budget * now)))

        found = min(self.ladder, key=distance, default=None)
        return found if found and distance(found) <= math.log(_REACH) else None

    def best(self, candidates: list[Choice]) -> Choice:
        if rung := self._nearest(max(map(self.trials.problem.cost_model.of, candidates))):
            on_route = [each for each in candidates if each.edges == rung.edges]
            at_size = [each for each in candidates if each.edges[0] == rung.edges[0]]
            candidates = on_route or at_size or candidates
        finalists = self.trials.finalists(candidates, _SIZES)
        return self.trials.best_of_each([finalists])[0].choice if finalists[1:] else finalists[0]

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, Scores | None]:
        return self.by_loss.inherited(choice)
