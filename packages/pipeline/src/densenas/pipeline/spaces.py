"""The space that `densenas run` measures and searches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from densenas.core.sources.pretrained.hub import HubError
from densenas.core.sources.spaces import PARENTS, load_space
from densenas.core.spaces.architecture import InputSize
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.files import short_hash
from densenas.core.storage.records import Document
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.data.dataset import Data
from densenas.data.sources import fit_space, suitable_space
from densenas.latency.conditions import BackendSettings
from densenas.search.forecast import Forecast, Recipes
from densenas.search.method import Sizing
from densenas.search.records import SearchPlan
from densenas.search.registry import method_for
from densenas.search.settings import SearchSettings
from densenas.train.run import Run


class ChosenSpace(Document):
    """A choice rests on timings, which differ the next time. So it is kept, with its question."""

    FORMAT: ClassVar[str] = "densenas-chosen-space"

    asked: str
    space: AnySpace


@dataclass(frozen=True)
class SpaceRequest:
    """`name` is what `load_space` takes. `shape` is the input size, channels and classes."""

    name: StrPath | None
    shape: tuple[InputSize, int | None, int | None]
    recipes: Recipes
    backend: BackendSettings
    announce: Callable[[str, Forecast], None]

    @property
    def searching(self) -> SearchSettings:
        return self.recipes.searching

    @property
    def from_scratch(self) -> bool:
        """The published recipe, and one channel, need a network of their own."""
        return self.searching.given.get("optimizer") == "sgd" or self.shape[1] == 1

    def key(self, data: Data) -> str:
        asked = self.name, self.shape, self.searching.target, self.backend, self.from_scratch
        return short_hash(f"{asked} {data.train.fingerprint}")


def space_for_run(run: Run, request: SpaceRequest) -> AnySpace:
    """What was asked for, or else `pretrained` for photos; at sizes that suit the target.

    A run that has begun keeps its space.
    """
    folder, asked = run.folder, request.key(run.data)
    # An earlier release left a notice if it chose a search from scratch for lack of the hub.
    if folder.chosen_space.exists() and not (
        run.force or folder.holds_search or folder.notice.exists()
    ):
        kept = ChosenSpace.load(folder.chosen_space)
        if kept.asked == asked and not (request.name and Path(request.name).is_file()):
            return kept.space
    space = _choose(run, request, None if run.force else _started(folder))
    ChosenSpace(asked=asked, space=space).save(folder.chosen_space)
    return space


def _started(run: RunFolder) -> AnySpace | None:
    # An earlier release kept no choice, but its plan has one once the parent is fine-tuned.
    taught = RunFolder(run.teacher).holds_training and not run.chosen_space.exists()
    has_one = run.search_settings.exists() and (run.holds_search or taught)
    return SearchPlan.load(run.search_settings).space if has_one else None


def _choose(run: Run, request: SpaceRequest, started: AnySpace | None) -> AnySpace:
    name, data, size = request.name, run.data, request.shape[0]
    if started and name in (None, "pretrained", started.name):
        return started.adapt(classes=len(data.class_names)).adapt(*request.shape)

    def sized(source: StrPath, others: Sequence[str]) -> AnySpace:
        found = fit_space(load_space(source), data).adapt(*request.shape)
        if started and size in (None, started.input_size):
            same = found.name == started.name and found.parent_name
            return started.adapt(classes=found.classes) if same else found.at_sizes(started.sizes)
        if not (target := request.searching.target):
            return found
        sizing = Sizing(others, target, size, request.backend, request.recipes, request.announce)
        chosen: AnySpace = method_for(found).space_for_budget(run, sizing)
        return chosen

    if not started:
        run.folder.notice.unlink(missing_ok=True)
    if name and name != "pretrained":
        return sized(name, ())
    if not name and (request.from_scratch or suitable_space(data) == "small"):
        return sized(suitable_space(data), ["small"])
    try:
        return sized("pretrained", PARENTS[1:])
    except HubError as error:
        raise HubError(
            f"This run needs pretrained weights. {error}\n--space also takes a network that you "
            f"have downloaded before. `--space {suitable_space(data)}` searches from scratch, "
            "which needs no weights, but is far less accurate on photos."
        ) from None
