"""Learning from a teacher's answers for the same crops (Hinton et al., 2015), and from the features
that its head reads (Romero et al., 2015).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.folding import with_norms_folded
from densenas.core.networks.least_squares import ridge
from densenas.core.networks.modules import head_of
from densenas.core.sources.model_header import Preprocessing
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.writing import StrPath
from densenas.data.batches.augmentation import resized_batch, size_at_scale
from densenas.data.readers.reader import some
from densenas.data.sets.dataset import Data
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.inference import fixed_layers
from densenas.train.teachers.predictor import Predictor, check_task, load_predictor
from densenas.train.teachers.vetting import vetted


def teacher_for(teacher: Predictor, data: Data, channels: int) -> Predictor | None:
    """With outputs in the order of the data's classes.

    A file that gives final boxes has no maps to learn from. It teaches by labelling images.
    """
    if teacher.threshold is not None and teacher.architecture is None:
        if not data.labelled_by:
            log.warning(
                "These images have labels, so the teacher's boxes add nothing. Give it further "
                "images to label with --unlabelled."
            )
        return None
    if (own := len(teacher.preprocessing.mean)) != channels:
        raise DensenasError(
            f"The teacher takes {own} channels, and this network takes {channels}. Set --channels, "
            "or choose another teacher."
        )
    return teacher.in_order_of(data.class_names)


def load_vetted(name: StrPath | ModelFile, data: Data, ranks: Distributed) -> Predictor:
    """A teacher or a rival must know every class, in any order, and do well on the images."""
    check_task(name, model := load_predictor(name), data)
    known = model.knowing(data.class_names).class_names
    if lacking := [each for each in data.class_names if each not in known]:
        flag = f", or correct the names with {model.file.flag('classes')}" if model.file else ""
        raise DensenasError(
            f"{name} was trained for other classes: it knows {some(known)}, and lacks "
            f"{some(lacking)}. Fine-tune it on these images first{flag}."
        )
    return vetted(name, model, data, ranks)


class Answers(NamedTuple):
    """A network's outputs, and the features that its head made them from, if those can be had."""

    outputs: Tensor
    features: Tensor | None


class Teacher:
    """`fed` is how the images that it is given were prepared."""

    def __init__(self, model: Predictor, fed: Preprocessing, ranks: Distributed) -> None:
        self._body, self._rest = None, model.network
        if (known := model.architecture) and isinstance(model.network, nn.Sequential):
            self._body = fixed_layers(known.body, model.network, ranks)
            self._rest = head_of(model.network)
        self._rest = ranks.place(with_norms_folded(self._rest))
        own = model.preprocessing
        self._sizes = fed.input_size, own.input_size
        mean, std, own_mean, own_std = (
            torch.tensor(v, device=ranks.device).view(1, -1, 1, 1)
            for v in (fed.mean, fed.std, own.mean, own.std)
        )
        self._scale, self._shift = std / own_std, (mean - own_mean) / own_std
        self._alike = (fed.mean, fed.std) == (own.mean, own.std)

    @property
    def shows_features(self) -> bool:
        return self._body is not None

    @torch.no_grad()
    @without_tf32()
    def answers(self, images: Tensor) -> Answers:
        x = resized_batch(images, size_at_scale(images, *self._sizes))
        x = x if self._alike else x * self._scale + self._shift
        features = self._body(x) if self._body else None
        return Answers(self._rest(x if features is None else features), features)


class FeatureMap(nn.Module):
    """From a student's features to its teacher's. It starts as the best fit to these examples."""

    spread: Tensor

    def __init__(self, students: Tensor, teachers: Tensor) -> None:
        super().__init__()
        students, teachers = students.flatten(1), teachers.flatten(1)
        self.register_buffer("spread", teachers.var(0).mean().sqrt().clamp_min(1e-6))
        self.linear = nn.Linear(students.shape[1], teachers.shape[1], device="meta")
        fitted = (nn.Parameter(p.contiguous()) for p in ridge(students, teachers / self.spread))
        self.linear.weight, self.linear.bias = fitted

    def forward(self, features: Tensor) -> Tensor:
        mapped: Tensor = self.linear(features.flatten(1))
        return mapped

    def loss(self, mapped: Tensor, teachers: Tensor) -> Tensor:
        """The share of the variance of the teacher's features that is not explained."""
        return functional.mse_loss(mapped.float(), teachers.flatten(1) / self.spread)
