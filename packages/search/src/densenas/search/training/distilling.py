"""Learning from a teacher's answers for the same crops (Hinton et al., 2015)."""

import torch
from torch import Tensor
from torch.nn import functional

from densenas.core.errors import DensenasError, log
from densenas.core.networks.folding import with_norms_folded
from densenas.core.networks.modules import to_device
from densenas.core.sources.model_header import Preprocessing
from densenas.core.storage.writing import StrPath
from densenas.search.data.augmentation import resized_batch
from densenas.search.data.dataset import Data
from densenas.search.data.readers.reader import some
from densenas.search.engine.distributed import Distributed
from densenas.search.training.classifiers import Classifier, load_classifier
from densenas.search.training.onnx_network import OnnxFile
from densenas.search.training.settings import TrainSettings
from densenas.search.training.vetting import vetted


def teacher_for(
    source: StrPath | OnnxFile,
    is_named: bool,
    data: Data,
    channels: int | None,
    ranks: Distributed,
) -> Classifier | None:
    """With the data's classes. One that the user has not named may turn out to be of no use."""
    teacher = load_classifier(source)
    if not is_named and teacher.class_names != data.class_names:
        log.info("The search's teacher knows other classes, so this trains on the labels alone.")
        return None
    if (own := len(teacher.preprocessing.mean)) != (channels or own):
        raise DensenasError(
            f"{source} takes {own} channels, and this network takes {channels}. Set --channels, "
            "or choose another teacher."
        )
    if is_named:
        teacher = for_classes_of(data, source, teacher, ranks)
    return teacher.in_order_of(data.class_names)


def for_classes_of(data: Data, name: object, model: Classifier, ranks: Distributed) -> Classifier:
    """A teacher or a rival must know every class, in any order, and do well on the images."""
    known = model.knowing(data.class_names).class_names
    if lacking := [each for each in data.class_names if each not in known]:
        flag = f", or correct the names with {model.file.flag('classes')}" if model.file else ""
        raise DensenasError(
            f"{name} was trained for other classes: it knows {some(known)}, and lacks "
            f"{some(lacking)}. Fine-tune it on these images first{flag}."
        )
    return vetted(name, model, data, ranks)


class Teacher:
    """`fed` is how the images that it is given were prepared."""

    def __init__(
        self, model: Classifier, fed: Preprocessing, settings: TrainSettings, ranks: Distributed
    ) -> None:
        self._network, self._settings = with_norms_folded(model.network), settings
        self.identity = model.identity
        to_device(self._network, ranks.device, ranks.memory_format)
        own, self._size = model.preprocessing, model.preprocessing.input_size
        mean, std, own_mean, own_std = (
            torch.tensor(v, device=ranks.device).view(1, -1, 1, 1)
            for v in (fed.mean, fed.std, own.mean, own.std)
        )
        self._scale, self._shift = std / own_std, (mean - own_mean) / own_std
        self._alike = (fed.mean, fed.std) == (own.mean, own.std)

    @torch.no_grad()
    def answers(self, images: Tensor) -> Tensor:
        x = resized_batch(images, self._size)
        logits: Tensor = self._network(x if self._alike else x * self._scale + self._shift)
        return logits

    def loss(self, images: Tensor, logits: Tensor, on_labels: Tensor) -> Tensor:
        weight, temperature = self._settings.teacher_weight, self._settings.teacher_temperature
        answers = self.answers(images)
        ours, theirs = ((z.float() / temperature).log_softmax(1) for z in (logits, answers))
        divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        return (1 - weight) * on_labels + weight * temperature**2 * divergence
