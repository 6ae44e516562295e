"""What a search stores about its settings and its supernet."""

from typing import ClassVar, Self

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.documents import Document
from densenas.core.storage.records import added
from densenas.core.storage.run_folder import RunFolder
from densenas.search.engine.stages import Plan
from densenas.search.supernet.settings import SearchSettings


class SearchPlan(Plan):
    """`table_hash` is None when MACs stand in for a table. With no steps, nothing was searched."""

    FORMAT: ClassVar[str] = "densenas-search-settings"

    space: AnySpace
    table_hash: str | None
    settings: SearchSettings

    @classmethod
    def from_dict(cls, values: object, source: str) -> Self:
        plan = super().from_dict(values, source)
        return plan.replace(settings=plan.settings.upgraded(bool(plan.space.parent_name)))


def refuse_unsearched(run: RunFolder) -> None:
    if run.search_result.exists() and not SearchPlan.load(run.search_settings).total_steps:
        raise DensenasError(
            f"{run.path} had too little time to search, so it has no supernet. Repeat its "
            "`densenas run` with more --max-minutes."
        )


class SupernetHeader(Document):
    """Stored with the supernet's weights. `target` is the resolved range of costs."""

    FORMAT: ClassVar[str] = "densenas-supernet"

    alpha: tuple[tuple[float, ...], ...]
    beta: tuple[float, ...]
    target: tuple[float, float] | None
    preprocessing: Preprocessing
    # For a pretrained space: the fine-tuned parent's channels, in the order that they have here.
    channel_order: dict[str, list[int]] | None = added(None)
