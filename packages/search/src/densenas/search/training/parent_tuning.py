"""Fine-tuning a space's parent. The supernet starts from it, and it teaches the winner."""

import time

from densenas.core.errors import DensenasError
from densenas.core.model import Model, ModelHeader
from densenas.core.parent_space import ParentSpace
from densenas.core.progress import log
from densenas.core.run import RunFolder, load_model
from densenas.core.tensor_files import load_header
from densenas.search.data.depth import FULL_16_BITS
from densenas.search.data.images import Data
from densenas.search.data.reading import ReadingSettings
from densenas.search.engine.distributed import Distributed
from densenas.search.supernet.search_data import SearchData
from densenas.search.training.settings import TrainSettings
from densenas.search.training.training import train

# Small networks learn from a teacher that sees more detail than they do.
_LEAST_SIDE_PX = 160
_SHARE_OF_SEARCH = 0.55


class ParentTuning:
    """It never sees the search's validation images, which must judge all candidates alike."""

    def __init__(
        self,
        space: ParentSpace,
        size: tuple[int, int],
        split: SearchData,
        run: RunFolder,
        force: bool,
    ) -> None:
        if split.settings.paths == "all" or not split.settings.share_weights:
            raise DensenasError(
                "A pretrained space shares the parent's weights, and runs one path at a time. "
                "Remove --preset paper, or choose another space."
            )
        self._split, self._folder, self._force = split, RunFolder(run.teacher), force
        kept = self._folder.initial
        has_copy = (
            kept.exists() and (p := load_header(kept, ModelHeader).parent) and p.name == space.name
        )
        self._source = None if has_copy else space.name
        self._init = kept if has_copy else None
        parent = load_model(kept if has_copy else space.name)
        own = ParentSpace.of(space.name, parent.architecture)
        bodies = (each.parent().whole.layers[:-1] for each in (own, own.for_int8("unsigned")))
        if space.parent().whole.layers[:-1] not in bodies:
            raise DensenasError(
                f"{space.name} is no longer the network that the table is for. Build it again."
            )
        self.preprocessing, scale = parent.preprocessing, max(1, _LEAST_SIDE_PX / max(size))
        # Upscaled thumbnails hold no more detail.
        scale = scale if split.settings.augment == "photo" else 1
        self._size = round(scale * size[0]), round(scale * size[1])

    def fine_tune(self, ranks: Distributed, device: str | None, deadline_s: float | None) -> Model:
        split, given, now_s = self._split, self._split.settings, time.monotonic()
        ends = [
            *([deadline_s] if deadline_s else []),
            *([now_s + 60 * given.max_minutes] if given.max_minutes else []),
        ]
        shared = {
            "epochs",
            "steps",
            "batch_size",
            "accumulate",
            "augment",
            "balance",
            "seed",
            "mixed_precision",
        }
        log.info("Fine-tuning the whole parent at %dx%d.", *self._size)
        train(
            self._source,
            Data(
                split.training,
                split.validation,
                split.class_names,
                reading=ReadingSettings(pixel_range=split.pixel_range or FULL_16_BITS),
            ),
            TrainSettings(**given.model_dump(include=shared), validation_fraction=0),
            self._folder.path,
            init=self._init,
            input_size=self._size,
            device=device,
            workers=ranks.workers,
            force=self._force,
            deadline_s=now_s + _SHARE_OF_SEARCH * (min(ends) - now_s) if ends else None,
        )
        return ranks.decide(lambda: Model.load(self._folder.model))
