"""Learning from a teacher's answers for the same crops (Hinton et al., 2015)."""

import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.networks.folding import with_norms_folded
from densenas.core.sources.model_header import Preprocessing
from densenas.core.storage.writing import StrPath
from densenas.data.augmentation import resized_batch
from densenas.data.dataset import Data
from densenas.data.readers.reader import some
from densenas.train.engine.distributed import Distributed
from densenas.train.teachers.classifier import Classifier, load_classifier
from densenas.train.teachers.onnx_network import OnnxFile
from densenas.train.teachers.vetting import vetted


def teacher_for(teacher: Classifier, data: Data, channels: int) -> Classifier:
    """With outputs in the order of the data's classes."""
    if (own := len(teacher.preprocessing.mean)) != channels:
        raise DensenasError(
            f"The teacher takes {own} channels, and this network takes {channels}. Set --channels, "
            "or choose another teacher."
        )
    return teacher.in_order_of(data.class_names)


def load_vetted(name: StrPath | OnnxFile, data: Data, ranks: Distributed) -> Classifier:
    """A teacher or a rival must know every class, in any order, and do well on the images."""
    model = load_classifier(name)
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

    def __init__(self, model: Classifier, fed: Preprocessing, ranks: Distributed) -> None:
        self._network = ranks.place(with_norms_folded(model.network))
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
