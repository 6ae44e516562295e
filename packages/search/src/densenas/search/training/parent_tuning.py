"""Fine-tuning a space's parent. The supernet starts from it, and it teaches the winner."""

import time

from densenas.core.errors import DensenasError
from densenas.core.model import Model, ModelHeader
from densenas.core.parent_space import ParentSpace
from densenas.core.progress import log
from densenas.core.run import RunFolder, load_model
from densenas.core.tensor_files import load_header
from densenas.search.data.dataset import Data
from densenas.search.data.depth import FULL_16_BITS
from densenas.search.data.proportions import side_of
from densenas.search.data.reading import ReadingSettings
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.recipe import IMAGE_SETTINGS
from densenas.search.supernet.search_data import SearchData
from densenas.search.supernet.settings import SearchSettings
from densenas.search.training.records import TrainPlan
from densenas.search.training.settings import TrainSettings
from densenas.search.training.training import train

# Small networks learn from a teacher that sees more detail than they do.
_LEAST_SIDE_PX = 160
_SHARE_OF_SEARCH = 0.55


def teachers_size(size: tuple[int, int], photos: bool) -> tuple[int, int]:
    """Upscaled thumbnails hold no more detail, so only `photos` are enlarged."""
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
        self._source = None if has_copy else space.name
        self._init = kept if has_copy else None
        self.parent = load_model(kept if has_copy else space.name)
        own = ParentSpace.of(space.name, self.parent.architecture)
        bodies = (each.parent().whole.layers[:-1] for each in (own, own.for_int8("unsigned")))
        if space.parent().whole.layers[:-1] not in bodies:
            raise DensenasError(
                f"{space.name} is no longer the network that the table is for. Build it again."
            )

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
        given, now_s = split.settings.model_dump(include=shared | IMAGE_SETTINGS), time.monotonic()
        log.info("Fine-tuning the whole parent at %dx%d.", *size)
        train(
            self._source,
            Data(
                split.training,
                split.validation,
                split.class_names,
                reading=ReadingSettings(pixel_range=split.pixel_range or FULL_16_BITS),
                by_groups=split.by_groups,
            ),
            TrainSettings(**given, validation_fraction=0),
            self._folder.path,
            init=self._init,
            input_size=size,
            device=device,
            workers=ranks.workers,
            force=self._force,
            deadline_s=end_s and now_s + _SHARE_OF_SEARCH * (end_s - now_s),
        )
        return ranks.decide(lambda: Model.load(self._folder.model))
