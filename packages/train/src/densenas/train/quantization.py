"""From a trained model to INT8: calibration, and if that loses accuracy, fine-tuning and floats."""

import copy
import hashlib
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from densenas.core.errors import log
from densenas.core.graphs.quantization import Int8Form, Range, float_layers
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.model import Model
from densenas.core.networks.novelty import Novelty, with_features
from densenas.core.networks.tensor_files import load_tensors, tensor_bytes
from densenas.core.progress import Progress
from densenas.core.sources.model_header import OperatingPoint
from densenas.core.storage.records import Document, added
from densenas.core.storage.writing import write_atomic
from densenas.data.batches.loader import Loader
from densenas.data.sets.dataset import Data
from densenas.data.sets.validation import TELLING_GROUPS
from densenas.train.engine.distributed import Distributed, RankLoader
from densenas.train.engine.recipe import Recipe
from densenas.train.evaluation.novelty import fit_novelty
from densenas.train.evaluation.refitting import held_out_again
from densenas.train.tasks import Task, task_for


class Int8Header(Document):
    FORMAT: ClassVar[str] = "densenas-int8"

    model_sha256: str
    ranges: dict[str, Range]
    floats: tuple[int, ...]
    operating_point: OperatingPoint | None = added(None)


def _sha256(model: Model) -> str:
    return hashlib.sha256(model.to_bytes()).hexdigest()


def load_int8(path: Path, model: Model, form: Int8Form) -> Int8Network | None:
    """None if the file was made from another model."""
    header, tensors = load_tensors(path, Int8Header)
    if header.model_sha256 != _sha256(model):
        return None
    network = Int8Network(model.architecture, model.network, form)
    network.novelty, network.operating_point = Novelty.among(tensors), header.operating_point
    network.load_state_dict(tensors)
    network.ranges, network.floats = header.ranges, frozenset(header.floats)
    return network


def save_int8(path: Path, model: Model, network: Int8Network) -> None:
    header = Int8Header(
        model_sha256=_sha256(model),
        ranges=network.ranges,
        floats=sorted(network.floats),
        operating_point=network.operating_point,
    )
    write_atomic(path, tensor_bytes(header, network.state_dict()))


_BATCH, _CALIBRATION_BATCHES, _STEPS = 32, 8, 300
# What may be lost in the end, and what fine-tuning can be expected to make up for.
_MAX_LOSS_POINTS, _RECOVERABLE_POINTS = 1.0, 5.0
# Folded weights differ widely in size, so each tensor's rate is this share of its own.
_RELATIVE_LR = 1e-3
_STAND_IN_IMAGES = 256


def _fine_tune(task: Task, rounded: Int8Network, floats: nn.Module, loader: RankLoader) -> None:
    """Towards the float model's answers, with gradients passed straight through the rounding."""
    groups = [
        {"params": [p], "lr": _RELATIVE_LR * max(float(p.detach().abs().mean()), 1e-4)}
        for p in rounded.parameters()
    ]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / _STEPS, 1 - step / _STEPS)
    )
    with Progress("Fine-tuning in INT8", _STEPS, "steps") as bar:
        for images, _ in islice(loader.shuffled(_BATCH // task.DETAIL**2, 1), _STEPS):
            with torch.no_grad():
                wanted = floats(images)
            task.divergence(rounded(images), wanted).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.update()


@torch.no_grad()
def _by_sensitivity(rounded: Int8Network, floats: nn.Module, images: Tensor) -> list[int]:
    """The layers, first the one that moves the logits most when it alone is in INT8."""
    everything, kept, expected = (
        frozenset(range(len(rounded.layers))),
        rounded.floats,
        floats(images),
    )

    def damage(index: int) -> float:
        rounded.floats = everything - {index}
        return float((rounded(images) - expected).square().mean())

    order = sorted(everything - kept, key=damage, reverse=True)
    rounded.floats = kept
    return order


def quantize(
    task: Task, model: Model, form: Int8Form, training: RankLoader, validation: RankLoader
) -> tuple[Int8Network, float]:
    """And the points that it loses on the validation images."""
    floats = training.ranks.copy_of(model.network)
    rounded = training.ranks.place(Int8Network(model.architecture, model.network, form))
    batches = [
        x for x, _ in islice(training.shuffled(_BATCH // task.DETAIL**2, 0), _CALIBRATION_BATCHES)
    ]
    rounded.calibrate(batches)

    def keep_floats(network: Int8Network, most_points: float) -> float:
        lost = task.points_lost(floats, network, validation)
        # The last one stays in INT8, or the file would be no INT8 file.
        for index in (
            _by_sensitivity(network, floats, batches[0])[:-1] if lost > most_points else ()
        ):
            network.floats |= {index}
            if (lost := task.points_lost(floats, network, validation)) <= most_points:
                break
        return lost

    if (lost := keep_floats(rounded, _RECOVERABLE_POINTS)) > _MAX_LOSS_POINTS:
        log.info("INT8 may lose over a point, so it is fine-tuned.")
        _fine_tune(task, tuned := copy.deepcopy(rounded), floats, training)
        rounded = tuned if task.points_lost(floats, tuned, validation) < lost else rounded
        lost = keep_floats(rounded, _MAX_LOSS_POINTS)
    if sensitive := rounded.floats - float_layers(rounded.layers, form):
        log.warning(
            "%d of the %d layers stay in FP32, since INT8 changes their answers most. The "
            "table did not predict that: go by the measured latency.",
            *(len(sensitive), len(rounded.layers)),
        )
    return rounded.cpu(), max(lost, 0)


def quantize_on(
    model: Model, form: Int8Form, data: Data, recipe: Recipe | None, ranks: Distributed
) -> Int8Network:
    """On the data's training images, cropped as in the `recipe` that the model was trained with."""
    how, (training, validation) = model.preprocessing, held_out_again(model, data, recipe)
    stand_ins = training.take(np.arange(len(training))[:: 1 + len(training) // _STAND_IN_IMAGES])
    crops = recipe.augmentation if recipe and recipe.augmentation.least_area else None
    loaders = Loader(training, how, ranks, crops), Loader(validation or stand_ins, how, ranks)
    network, lost = quantize(task_for(data), model, form, *loaders)
    if model.novelty:
        placed, whole = ranks.place(network), model.architecture.whole
        network.novelty = fit_novelty(
            model, lambda x: with_features(placed, whole, x)[1], training, validation, ranks
        )
        network.cpu()
    if validation and validation.group_count >= TELLING_GROUPS:
        log.info("INT8 loses %.1f points on %d validation images.", lost, len(validation))
    else:
        log.info(
            "There are too few validation images to tell what INT8 loses. Go by the file's "
            "accuracy on the test images."
        )
    return network
