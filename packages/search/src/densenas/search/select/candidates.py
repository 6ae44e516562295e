"""What a method gives: every network of its space, with a score that selection can use."""

from dataclasses import dataclass, field

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice
from densenas.search.select.cost_model import CostModel
from densenas.search.select.ranking import Ranker
from densenas.search.select.viterbi import WINDOW, Limits, best_within, dearest_below, viterbi
from densenas.train.engine.loop import History
from densenas.train.tasks.results import Scores


@dataclass
class Candidates:
    """The `distribution` proposes `count` networks, and the `ranker` chooses one of them.

    Without a ranker, only one is proposed at a time, and nothing is inherited.

    `parent` is the model that they are subnets of. `scores` are those of a supernet as a whole,
    where that is how it ran. `history` and `warnings` tell how the search went.
    """

    distribution: Distribution
    ranker: Ranker | None
    count: int
    parent: Model | None = None
    scores: Scores | None = None
    history: History = field(default_factory=list)
    warnings: tuple[str, ...] = ()

    def unbudgeted(self, cost_model: CostModel) -> list[Choice]:
        return [viterbi(self.distribution)]

    def within(
        self, cost_model: CostModel, target: float | None, high: float, limits: Limits
    ) -> tuple[list[Choice], list[str]]:
        """The likeliest that cost nearly `high`, a margin under `target`, and any warnings."""
        costs = cost_model.near(target)
        limits = [*limits, *cost_model.beyond(costs, high)]

        def within(low: float, high: float) -> list[Choice]:
            return best_within(self.distribution, costs, low, high, self.count, limits)

        if found := within(WINDOW * high if target else 0.0, high):
            return found, []
        cost = dearest_below(cost_model.encoding, costs, high, limits)
        found = within(cost * (1 - 1e-9), cost * (1 + 1e-9)) if cost else []
        if not found:
            raise DensenasError(
                f"No network costs at most {high:.4g} {cost_model.unit} within the limits on MACs "
                "and parameters. Raise them, or the target."
            )
        return found, [
            f"No network lies between {WINDOW * high:.4g} and {high:.4g} {cost_model.unit}. This "
            "is the slowest one below that."
        ]

    def inherited(self, choice: Choice) -> tuple[Model | None, Scores | None]:
        """What the network's training starts from, unless that is from scratch, and its scores."""
        if self.ranker is None:
            return None, None
        network, scores = self.ranker.inherited(choice)
        if self.parent is None:
            return None, scores
        return self.parent.with_subnet(
            self.distribution.encoding.architecture(choice), network
        ), scores
