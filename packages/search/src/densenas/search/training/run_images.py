"""The images of a run, at the service of its export."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from densenas.core.deployment import ScoredOn
from densenas.core.errors import DensenasError
from densenas.core.files import Document, StrPath, write_atomic
from densenas.core.int8_network import Int8Network
from densenas.core.model import Model
from densenas.core.onnx_graph import Floats
from densenas.core.progress import log
from densenas.core.quantization import Int8Form, Range
from densenas.core.run import home_of
from densenas.core.tensor_files import load_tensors, tensor_bytes
from densenas.search.data.dataset import Data
from densenas.search.data.feed import Feed
from densenas.search.data.validation import TELLING_GROUPS, split_for_training
from densenas.search.engine.distributed import Distributed, choose_device
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.scoring import evaluation_batch_size, score_network
from densenas.search.engine.stages import data_for
from densenas.search.training.inheriting import recipe_of
from densenas.search.training.quantizing import quantize
from densenas.search.training.scored_images import ScoredImages

_STAND_IN_IMAGES = 256


class Int8Header(Document):
    FORMAT: ClassVar[str] = "densenas-int8"

    model_sha256: str
    ranges: dict[str, Range]
    floats: tuple[int, ...]


@dataclass
class RunImages:
    """Lets an export calibrate INT8 and score its file.

    `source` is what is exported. By default, `data` is that of its run.
    """

    source: StrPath
    data: StrPath | Data | None = None
    device: str | None = None
    workers: int | None = None

    _found: tuple[Model, ScoredImages | DensenasError] | None = field(
        default=None, init=False, repr=False, compare=False
    )

    def _images(self, model: Model) -> ScoredImages | DensenasError:
        """Or why there are none. They are read once for all that one export asks."""
        if self._found is None or self._found[0] is not model:
            home = home_of(self.source)
            try:
                self._found = model, ScoredImages.of(model, home, data_for(home, self.data))
            except DensenasError as error:
                self._found = model, error
        return self._found[1]

    def scored_on(self, model: Model) -> ScoredOn | None:
        if isinstance(found := self._images(model), DensenasError):
            return None
        fingerprint = found.fingerprint(found.test)
        return ScoredOn(fingerprint=fingerprint, images=len(found.test), own=found.own)

    def quantized(self, model: Model, form: Int8Form) -> Int8Network:
        """A run keeps it, so that the same file can be written again without the images.

        One that is calibrated on other images is kept apart, under their fingerprint.
        """
        home, sha256 = home_of(self.source), hashlib.sha256(model.to_bytes()).hexdigest()
        found, suffix = self._images(model), ""
        if isinstance(found, ScoredImages) and not found.own:
            suffix = f"-{found.fingerprint(found.data.train)}"
        kept = home and home.path / f"int8-{form}{suffix}.safetensors"
        if kept and kept.exists() and (self.data is None or isinstance(found, ScoredImages)):
            header, tensors = load_tensors(kept, Int8Header)
            if header.model_sha256 == sha256:
                network = Int8Network(model.architecture, model.network, form)
                network.load_state_dict(tensors)
                network.ranges, network.floats = header.ranges, frozenset(header.floats)
                return network
        if isinstance(found, DensenasError):
            raise DensenasError(f"INT8 is calibrated on the model's training images. {found}")
        known = found.data.train.where(found.data.train.labels < len(model.class_names))
        training, validation = split_for_training(
            known, None, model.trained_on, found.data.by_groups
        )
        stand_ins = training.take(
            np.arange(len(training))[:: 1 + len(training) // _STAND_IN_IMAGES]
        )
        recipe = recipe_of(home) if home else None
        # Under torchrun, one rank exports while the others wait.
        how, ranks = (
            model.preprocessing,
            Distributed(choose_device(self.device, 0), workers=self.workers),
        )
        with explained_failures():
            crops = recipe and recipe.augmentation.least_area
            feed = Feed(training, how, ranks, recipe.augmentation if recipe and crops else None)
            network, lost = quantize(model, form, feed, Feed(validation or stand_ins, how, ranks))
        if validation and validation.group_count >= TELLING_GROUPS:
            log.info("INT8 loses %.1f points on %d validation images.", lost, len(validation))
        else:
            log.info(
                "There are too few validation images to tell what INT8 loses. Go by the file's "
                "accuracy on the test images."
            )
        if kept:
            header = Int8Header(
                model_sha256=sha256, ranges=network.ranges, floats=sorted(network.floats)
            )
            write_atomic(kept, tensor_bytes(header, network.state_dict()))
        return network

    def top1(
        self, model: Model, infer: Callable[[Floats], Floats], batch_size: int
    ) -> float | None:
        if self.data is None and home_of(self.source) is None:
            return None
        if isinstance(found := self._images(model), DensenasError):
            log.warning("The file's accuracy is not measured. %s", found)
            return None

        def logits(images: Tensor) -> Tensor:
            batches = np.resize(
                images.numpy(), (-(-len(images) // batch_size), batch_size, *images.shape[1:])
            )
            return torch.from_numpy(np.concatenate([*map(infer, batches)])[: len(images)])

        feed = Feed(
            found.test, model.preprocessing, Distributed(torch.device("cpu"), workers=self.workers)
        )
        size = max(batch_size, evaluation_batch_size(model.architecture.input_size))
        with explained_failures():
            return score_network(logits, feed, found.data.class_names, size).top1
