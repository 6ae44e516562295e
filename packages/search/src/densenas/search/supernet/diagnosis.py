"""Signs that a supernet's α and β should not be trusted."""

from collections.abc import Iterator

from densenas.search.select.cost_model import CostModel
from densenas.search.select.viterbi import viterbi
from densenas.search.supernet.trainer import SupernetTrainer

_UNDECIDED = 0.01
_COLLAPSED = 0.02
_COST_ALONE = 0.9


def diagnose(trainer: SupernetTrainer, cost_model: CostModel) -> Iterator[str]:
    if max(trainer.decided) < _UNDECIDED:
        yield (
            "The search stayed undecided: α and β have hardly moved. Search for more epochs, or "
            "give `search run` a higher --arch-lr."
        )
    fix = "Give a target, or give `search run` a lower --lambda."
    bottom = cost_model.lowest + _COLLAPSED * (cost_model.highest - cost_model.lowest)
    if not trainer.target and cost_model.of(viterbi(trainer.arch_params.distribution())) <= bottom:
        yield f"The search collapsed to about the cheapest network of the space. {fix}"
    if trainer.cost_share > _COST_ALONE:
        yield f"The search was driven by cost alone: the data hardly moved α. {fix}"
