"""The images of a run, at the service of its export."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError, log
from densenas.core.graphs.quantization import Int8Form
from densenas.core.graphs.weights import Floats
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import OperatingPoint
from densenas.core.sources.resolve import home_of
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath
from densenas.data.batches.loader import Loader
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import usual_size
from densenas.data.sets.leakage import left_out_notice
from densenas.train.engine.distributed import Distributed, choose_device
from densenas.train.engine.failures import explained_failures
from densenas.train.engine.plans import data_for
from densenas.train.evaluation.refitting import limits_misses, point_in_int8, refitted
from densenas.train.evaluation.screening import scores_of, screen
from densenas.train.evaluation.test_images import ScoredImages
from densenas.train.inheritance import recipe_of
from densenas.train.quantization import load_int8, quantize_on, save_int8
from densenas.train.tasks import task_for
from densenas.train.tasks.results import Scores


class ScoredOn(Record):
    """The images that a file's accuracy is of. `own` says that they are its run's test images."""

    fingerprint: str
    images: int
    own: bool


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
        if self._found is None or self._found[0].network is not model.network:
            home = home_of(self.source)
            try:
                data = data_for(home, self.data, model.training_set)
                self._found = model, ScoredImages.of(model, home, data)
            except DensenasError as error:
                self._found = model, error
        return self._found[1]

    def scored_on(self, model: Model) -> ScoredOn | None:
        if isinstance(found := self._images(model), DensenasError) or found.problem:
            return None
        fingerprint = found.fingerprint(found.test)
        return ScoredOn(fingerprint=fingerprint, images=len(found.test), own=found.own)

    def usual_frame(self, model: Model) -> tuple[tuple[int, int], bytes] | None:
        """The images' usual height and width, and one of them as a JPEG of that size."""
        if isinstance(found := self._images(model), DensenasError):
            return None
        size, file = usual_size(found.data.train), io.BytesIO()
        image = next(found.data.train.probe(pixel_range=model.preprocessing.pixel_range))
        image.resize(size[::-1]).save(file, "JPEG", quality=90)
        return size, file.getvalue()

    @without_tf32()
    def quantized(self, model: Model, form: Int8Form) -> Int8Network:
        """A run keeps it, so that the same file can be written again without the images.

        One that is calibrated on other images is kept apart, under their fingerprint.
        """
        home, found, suffix = home_of(self.source), self._images(model), ""
        if isinstance(found, ScoredImages) and not found.own:
            suffix = f"-{found.fingerprint(found.data.train)}"
        kept = home and home.path / f"int8-{form}{suffix}.safetensors"
        usable = self.data is None or isinstance(found, ScoredImages)
        network = load_int8(kept, model, form) if usable and kept and kept.exists() else None
        if network and (network.operating_point or not limits_misses(model)):
            return network
        if isinstance(found, DensenasError):
            raise DensenasError(f"INT8 is calibrated on the model's training images. {found}")
        # Under torchrun, one rank exports while the others wait.
        ranks = Distributed(choose_device(self.device, 0), workers=self.workers)
        recipe = recipe_of(home) if home else None
        with explained_failures():
            network = network or quantize_on(model, form, found.data, recipe, ranks)
            network.operating_point = point_in_int8(model, network, found.data, recipe, ranks)
        if kept:
            save_int8(kept, model, network)
        return network

    def refitted(self, model: Model, point: OperatingPoint) -> Model:
        """A model at another input size, with the goal of the operating point that it had."""
        if isinstance(found := self._images(model), DensenasError):
            raise DensenasError(
                f"At another input size, pass and reject need a new threshold, which is chosen on "
                f"the model's images. {found}"
            )
        home, ranks = home_of(self.source), Distributed(torch.device("cpu"), workers=self.workers)
        with explained_failures():
            return refitted(model, point, found.data, recipe_of(home) if home else None, ranks)

    def scores(
        self, model: Model, infer: Callable[[Floats], list[Floats]], batch_size: int
    ) -> Scores | None:
        if self.data is None and home_of(self.source) is None:
            return None
        if isinstance(found := self._images(model), DensenasError) or found.problem:
            cause = found if isinstance(found, DensenasError) else found.problem
            log.warning("The file's accuracy is not measured. %s", cause)
            return None

        if found.left_out:
            log.warning("%s", left_out_notice(found.left_out, found.left_out + len(found.test)))

        def answers(images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
            shape = -(-len(images) // batch_size), batch_size, *images.shape[1:]
            outputs = zip(*map(infer, np.resize(images.numpy(), shape)), strict=True)
            first, *more = (torch.from_numpy(np.concatenate(o)[: len(images)]) for o in outputs)
            return (first, more[0]) if more else first

        loader = Loader(
            found.test, model.preprocessing, Distributed(torch.device("cpu"), workers=self.workers)
        )
        with explained_failures():
            task = task_for(found.data)
            return scores_of(task, screen(task, answers, loader, model), loader, found.data)
