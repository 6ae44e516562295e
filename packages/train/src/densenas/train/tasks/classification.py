"""One class for each image."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import Tensor
from torch.nn import functional

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.networks.modules import head_of
from densenas.core.spaces.architecture import Architecture
from densenas.data.decoder import UNREADABLE
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks.base import Network, Task
from densenas.train.tasks.scores import Evaluation, Predictions, score

# How far ln T is expected to lie from 0. Without this, a few images that are all right give T = 0.
_PRIOR_SPREAD = 0.5


@torch.no_grad()
def fit_temperature(network: Network, loader: RankLoader) -> float:
    """The likeliest one, given the loader's labels (Guo et al., 2017)."""
    batches = [(network(x).cpu().numpy(), y.cpu().numpy()) for x, y in loader.once()]
    everyones = [batch for own in loader.ranks.gather(batches) for batch in own]
    logits, labels = map(np.concatenate, zip(*everyones, strict=True))
    rows = np.flatnonzero(labels != UNREADABLE)

    def loss(log_t: float) -> float:
        on_images = log_softmax(logits.astype(float) / math.exp(log_t), 1)[rows, labels[rows]]
        return float((log_t / _PRIOR_SPREAD) ** 2 / 2 - on_images.sum())

    return round(math.exp(minimize_scalar(loss, bounds=(-3, 3)).x), 3)


class Classification(Task):
    def with_head(self, network: Architecture, class_names: tuple[str, ...]) -> Architecture:
        return network.replace(classes=len(class_names))

    def head_weights(
        self, donor: Model, class_names: tuple[str, ...], is_tuned: bool
    ) -> dict[str, Tensor]:
        """The classes that the donor knows keep their rows."""
        known, weights = donor.class_names, {}
        # A checkpoint's numbers may be no names, and torchvision sorts 10 before 2.
        unnamed = not is_tuned and known == tuple(map(str, range(len(known))))
        unsure = unnamed and (len(known) > 10 or class_names[: len(known)] != known)
        places = {} if unsure else {name: n for n, name in enumerate(known)}
        kept = {n: places[name] for n, name in enumerate(class_names) if name in places}
        # A random classifier sends noise into the pretrained features while it learns.
        for name, old in (
            head_of(donor.network).state_dict().items() if kept or donor.parent else ()
        ):
            weights[name] = old.new_zeros(len(class_names), *old.shape[1:])
            weights[name][[*kept]] = old[[*kept.values()]]
        return weights

    def loss(self, outputs: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        total = functional.cross_entropy(
            outputs.float(),
            labels,
            ignore_index=UNREADABLE,
            reduction="sum",
            label_smoothing=smoothing,
        )
        return total / len(labels)

    def divergence(self, outputs: Tensor, wanted: Tensor, softening: float = 1.0) -> Tensor:
        """Hinton et al. (2015). The square keeps the size of the gradients."""
        ours, theirs = ((z.float() / softening).log_softmax(1) for z in (outputs, wanted))
        return softening**2 * functional.kl_div(
            ours, theirs, reduction="batchmean", log_target=True
        )

    def calibrated(self, model: Model, validation: RankLoader) -> Model:
        return replace(model, temperature=fit_temperature(model.network, validation))

    @torch.no_grad()
    def predict(self, network: Network, loader: RankLoader, temperature: float = 1) -> Predictions:
        rows = []
        for images, labels in loader.once():
            logits = network(images)
            guesses = logits.topk(min(5, logits.shape[1])).indices
            confidence = (logits / temperature).softmax(1).amax(1)
            rows.append(torch.column_stack([labels.float(), confidence, guesses.float()]))
        own = [np.column_stack([loader.positions, torch.cat(rows).cpu().numpy()])] if rows else []
        table = np.concatenate([part for parts in loader.ranks.gather(own) for part in parts])
        readable = table[table[:, 1] != UNREADABLE]
        if not len(readable):
            raise DensenasError("None of the images to evaluate on can be read. Replace them.")
        readable = readable[readable[:, 0].argsort()]
        whole = np.delete(readable, 2, 1).astype(np.int64)
        return Predictions(
            whole[:, 0], whole[:, 1], whole[:, 2:], readable[:, 2], len(table) - len(readable)
        )

    def score(
        self, predictions: Predictions, loader: RankLoader, class_names: tuple[str, ...]
    ) -> Evaluation:
        return score(predictions, class_names, loader.images.groups)
