"""Fine-tuning a space's parent. The supernet starts from it, and it teaches the winner."""

import math
from dataclasses import replace
from pathlib import Path

from torch import nn

from densenas.core.errors import DensenasError, log
from densenas.core.networks.loading import load_model
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import ModelHeader, Parent
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits, side_of
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.time_limits import TEACHER_SHARE, end_of_share
from densenas.search.data.dataset import Data
from densenas.search.data.depth import FULL_16_BITS
from densenas.search.data.reading import ReadingSettings
from densenas.search.derivation.pricing import Pricing
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.recipe import IMAGE_SETTINGS
from densenas.search.methods.pretrained.routes import routes_by_size, whole_choice
from densenas.search.supernet.search_data import SearchData
from densenas.search.supernet.settings import SearchSettings
from densenas.search.training.records import TrainPlan
from densenas.search.training.settings import TrainSettings
from densenas.search.training.stage import train

# Small networks learn from a teacher that sees more detail than they do.
_LEAST_SIDE_PX = 160
_TEACHERS_BUDGETS = 2.5


def teachers_size(
    pricing: Pricing, target: tuple[float, float] | None, photos: bool
) -> tuple[int, int]:
    """The largest at which the whole parent is not far over the budget.

    Upscaled thumbnails hold no more detail, so only `photos` are enlarged beyond that.
    """
    encoding, most = pricing.encoding, _TEACHERS_BUDGETS * target[1] if target else math.inf
    wholes = [whole_choice(encoding, own) for own, *_ in routes_by_size(encoding)]
    size = encoding.architecture(
        largest_that_fits(wholes, pricing.of, most) or wholes[0]
    ).input_size
    scale = max(1, _LEAST_SIDE_PX / side_of(size)) if photos else 1
    return round(scale * size[0]), round(scale * size[1])


class ParentTuning:
    """It never sees the search's validation images, which must judge all candidates alike."""

    def __init__(
        self, space: ParentSpace, settings: SearchSettings, run: RunFolder, force: bool
    ) -> None:
        if settings.paths == "all" or not settings.share_weights:
            raise DensenasError(
                "A pretrained space shares the parent's weights, and runs one path at a time. "
                "Remove --preset paper, or choose another space."
            )
        self._folder, self._force = RunFolder(run.teacher), force
        kept = self._folder.initial
        has_copy = (
            kept.exists() and (p := load_header(kept, ModelHeader).parent) and p.name == space.name
        )
        # With --force, the user's own file is read again: they may have trained it further.
        self._from_copy = bool(has_copy) and not (force and Path(space.name).exists())
        self.parent = load_model(kept if self._from_copy else space.name)
        if not self.parent.parent or self.parent.parent.name != space.name:  # One of our own.
            licence = self.parent.parent.licence if self.parent.parent else None
            self.parent = replace(
                self.parent, parent=Parent(name=space.name, revision=None, licence=licence)
            )
        own = ParentSpace.of(space.name, self.parent.architecture)
        bodies = (each.parent().whole.layers[:-1] for each in (own, own.for_int8("unsigned")))
        if space.parent().whole.layers[:-1] not in bodies:
            raise DensenasError(
                f"{space.name} is not the network that the table is for. Build the table again."
            )

    def _keep_copy(self, class_names: tuple[str, ...]) -> None:
        """The teacher must have the search's classes and no others, so other names are dropped."""
        known = self.parent.class_names
        other_task = self.parent.trained_on and known != class_names
        names = tuple(f"earlier class {n}" for n in range(len(known))) if other_task else known
        replace(self.parent, class_names=names).save(self._folder.initial)

    def fine_tune(
        self,
        split: SearchData,
        size: tuple[int, int],
        ranks: Distributed,
        device: str | None,
        end_s: float | None,
    ) -> Model:
        """One that has begun keeps its size."""
        if self._folder.holds_training and not self._force:
            size = TrainPlan.load(self._folder.train_settings).architecture.input_size
        shared = {"epochs", "steps", "batch_size", "accumulate", "seed", "mixed_precision"}
        given = split.settings.model_dump(include=shared | IMAGE_SETTINGS)
        minutes = split.settings.max_minutes
        given["max_minutes"] = minutes and TEACHER_SHARE * minutes
        log.info("Fine-tuning the whole parent at %dx%d.", *size)
        if not self._from_copy:
            ranks.decide(lambda: self._keep_copy(split.class_names))
        train(
            None,
            Data(
                split.training,
                split.validation,
                split.class_names,
                reading=ReadingSettings(pixel_range=split.pixel_range or FULL_16_BITS),
                by_groups=split.by_groups,
            ),
            TrainSettings(**given, validation_fraction=0),
            self._folder.path,
            init=self._folder.initial,
            input_size=size,
            device=device,
            workers=ranks.workers,
            force=self._force,
            deadline_s=end_of_share(TEACHER_SHARE, end_s),
        )
        return ranks.decide(lambda: Model.load(self._folder.model))


def inherited_model(run: RunFolder, architecture: Architecture, network: nn.Sequential) -> Model:
    """With the classes, preprocessing and record of the fine-tuned parent that it is a part of."""
    whole = Model.load(RunFolder(run.teacher).model).at_size(architecture.input_size)
    sized = architecture.replace(classes=len(whole.class_names))
    return replace(whole, architecture=sized, network=network)
