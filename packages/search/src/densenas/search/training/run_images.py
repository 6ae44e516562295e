"""The images of a run, at the service of its export."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.files import Document, StrPath, write_atomic
from densenas.core.int8_network import Int8Network
from densenas.core.model import Model
from densenas.core.onnx_graph import Floats
from densenas.core.progress import log
from densenas.core.quantization import Int8Form, Range
from densenas.core.run import home_of
from densenas.core.tensor_files import load_tensors, tensor_bytes
from densenas.search.data.feed import Feed
from densenas.search.data.images import Data
from densenas.search.engine.distributed import Distributed, choose_device
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.scoring import evaluation_batch_size, score_network
from densenas.search.engine.stages import data_for
from densenas.search.training.confidence import split_for_validation
from densenas.search.training.evaluation import data_of_model
from densenas.search.training.quantizing import quantize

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

    def _data(self, model: Model) -> Data:
        home = home_of(self.source)
        self.data = data_for(home, self.data)
        return data_of_model(model, home, self.data)

    def quantized(self, model: Model, form: Int8Form) -> Int8Network:
        """A run keeps it, so that the same file can be written again without the images."""
        home, sha256 = home_of(self.source), hashlib.sha256(model.to_bytes()).hexdigest()
        kept = home and home.path / f"int8-{form}.safetensors"
        if kept and kept.exists():
            header, tensors = load_tensors(kept, Int8Header)
            if header.model_sha256 == sha256:
                network = Int8Network(model.architecture, model.network, form)
                network.load_state_dict(tensors)
                network.ranges, network.floats = header.ranges, frozenset(header.floats)
                return network
        try:
            data = self._data(model)
        except DensenasError as error:
            raise DensenasError(
                f"INT8 is calibrated on the model's training images. {error}"
            ) from None
        training, validation = split_for_validation(data.train, None)
        validation = validation or training.take(
            np.arange(len(training))[:: 1 + len(training) // _STAND_IN_IMAGES]
        )
        # Under torchrun, one rank exports while the others wait.
        how, ranks = (
            model.preprocessing,
            Distributed(choose_device(self.device, 0), workers=self.workers),
        )
        with explained_failures():
            feed = Feed(training, how, ranks, "photo" if how.crop_fraction else "none")
            network = quantize(model, form, feed, Feed(validation, how, ranks))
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
        try:
            data = self._data(model)
        except DensenasError as error:
            log.warning("The file's accuracy is not measured. %s", error)
            return None

        def logits(images: Tensor) -> Tensor:
            batches = np.resize(
                images.numpy(), (-(-len(images) // batch_size), batch_size, *images.shape[1:])
            )
            return torch.from_numpy(np.concatenate([*map(infer, batches)])[: len(images)])

        feed = Feed(
            data.test, model.preprocessing, Distributed(torch.device("cpu"), workers=self.workers)
        )
        size = max(batch_size, evaluation_batch_size(model.architecture.input_size))
        with explained_failures():
            return score_network(logits, feed, model.class_names, size).top1
