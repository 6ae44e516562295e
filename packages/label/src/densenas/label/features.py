"""The features of a large frozen model, in which images of one class lie close together."""

import io
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import require
from densenas.core.graphs.weights import Floats
from densenas.core.progress import Progress
from densenas.core.sources.model_header import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from densenas.core.sources.pretrained.hub import WEIGHTS, Files
from densenas.core.storage.files import cache_folder, file_sha256, short_hash
from densenas.core.storage.writing import write_atomic
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.batches.loader import Loader
from densenas.data.files.depth import PixelRange
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import Distributed

MODEL, LICENCE = "facebook/dinov2-small", "Apache-2.0"
_INSTALL = "Install it with `pip install transformers`, or the [labelling] extra."
_SIDE_PX, _BATCH, _IMAGES_IN_A_FILE = 196, 16, 512


def computed(
    features: Callable[[Tensor], Tensor], images: Images, how: Preprocessing, ranks: Distributed
) -> Floats:
    """A row for each image. That of an unreadable one is all zeros."""
    loader = Loader(images, how, ranks)
    with torch.no_grad():
        rows = [features(x).float() * (y != UNREADABLE)[:, None] for x, y in loader.once(_BATCH)]
    found: Floats = torch.cat(rows).cpu().numpy()[np.argsort(loader.positions)]
    return found


class FeatureModel:
    """Features are kept in the cache by the weights, the device and what each image holds."""

    def __init__(self, ranks: Distributed, pixel_range: PixelRange | None) -> None:
        self._library, self._ranks = require("transformers", _INSTALL), ranks.alone
        self._weights = Files(MODEL).path(WEIGHTS)
        self._how = Preprocessing(
            input_size=_SIDE_PX,
            mean=IMAGENET_MEAN,
            std=IMAGENET_STD,
            interpolation="bicubic",
            pixel_range=pixel_range,
        )
        # Where a CPU has instructions for it, bfloat16 takes a third of the time.
        able = getattr(torch.cpu, "get_capabilities", dict[str, bool])().get("avx512_bf16")
        self._dtype = torch.bfloat16 if able and ranks.device.type == "cpu" else torch.float32
        self.identity = short_hash(f"{file_sha256(self._weights)} {self._how}")
        self._folder = cache_folder() / "features" / f"{self.identity}-{ranks.device.type}-{able}"

    @cached_property
    def _network(self) -> Any:
        self._library.logging.disable_progress_bar()
        found = self._library.Dinov2Model.from_pretrained(self._weights.parent)
        return found.to(self._ranks.device, self._dtype).eval()

    def _run(self, images: Tensor) -> Tensor:
        """The class token, beside the mean of the patches."""
        tokens = self._network(pixel_values=images.to(self._dtype)).last_hidden_state.float()
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    def _stored(self, images: Images) -> Iterator[tuple[bytes, Floats]]:
        for path in sorted(self._folder.glob("*.npz")):
            with np.load(path) as stored:
                if (wanted := np.isin(digests := stored["digests"], images.digests)).any():
                    yield from zip(digests[wanted].tolist(), stored["rows"][wanted], strict=True)

    def of(self, images: Images) -> Floats:
        """As `computed` gives them."""
        known = dict(self._stored(images))
        due = images.where(np.array([each not in known for each in images.digests.tolist()], bool))
        with Progress(f"Looking at the images with {MODEL}", len(due), "images") as bar:
            for start in range(0, len(due), _IMAGES_IN_A_FILE):
                some = due.take(np.arange(len(due))[start : start + _IMAGES_IN_A_FILE])
                rows = computed(self._run, some, self._how, self._ranks).astype(np.float16)
                known |= zip(some.digests.tolist(), rows, strict=True)
                readable = rows.any(1)
                np.savez(
                    content := io.BytesIO(), digests=some.digests[readable], rows=rows[readable]
                )
                name = short_hash(some.digests.tobytes().hex())
                write_atomic(self._folder / f"{name}.npz", content.getvalue())
                bar.update(len(some))
        return np.array([known[each] for each in images.digests.tolist()], np.float32)
