"""Signs that a search's architecture should not be trusted."""

from densenas.search.derivation.pricing import Pricing
from densenas.search.engine.scoring import Evaluation

_CHANCE_MARGIN = 0.1
_UNDECIDED = 0.01
_COLLAPSED = 0.02
_COST_ALONE = 0.9


def near_chance(scores: Evaluation, balanced: bool) -> bool:
    """Within a tenth of the way from always naming one class to being always right."""
    classes = sum(value is not None for value in scores.recall.values())
    accuracy, chance = scores.top1, scores.largest_class_percent
    if balanced:
        accuracy, chance = scores.balanced_top1, 100 / classes
    return accuracy < chance + _CHANCE_MARGIN * (100 - chance)


def diagnose(
    scores: Evaluation,
    balanced: bool,
    decided: tuple[float, float],
    pricing: Pricing,
    unbudgeted_cost: float | None,
    cost_share: float,
) -> list[str]:
    found = []
    if near_chance(scores, balanced):
        found.append(
            f"The supernet is near chance ({scores.top1:.1f}% on validation images, where the "
            f"largest class is {scores.largest_class_percent:.1f}%), so this architecture means "
            "nothing. Search for more --epochs, and check the labels."
        )
    if max(decided) < _UNDECIDED:
        found.append(
            "The search stayed undecided: α and β have hardly moved. Search for more "
            "--epochs, or raise --arch-lr."
        )
    bottom = pricing.lowest + _COLLAPSED * (pricing.highest - pricing.lowest)
    if unbudgeted_cost is not None and unbudgeted_cost <= bottom:
        found.append(
            "The search collapsed to about the cheapest network of the space. Give a target, or "
            "lower --lambda."
        )
    if cost_share > _COST_ALONE:
        found.append(
            "The search was driven by cost alone: the data hardly moved α. Give a target, or "
            "lower --lambda."
        )
    return found
