"""One class for each image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.networks.modules import head_of
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Array
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.files.stores import Indices
from densenas.data.readers.reader import class_called, some
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.data.sets.validation import TELLING_GROUPS
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks.base import Network, Task
from densenas.train.tasks.classification.calibration import (
    fit_temperature,
    lifted_by,
    logits_of,
    rare_class_lift,
)
from densenas.train.tasks.classification.mistakes import Mistakes, find_mistakes
from densenas.train.tasks.classification.scores import Evaluation, Predictions, TrainResult, score
from densenas.train.tasks.results import Answer


class Classified(Answer):
    """`probabilities` holds the likeliest classes, best first."""

    label: str | None
    probabilities: dict[str, float]

    def __str__(self) -> str:
        likeliest = ", ".join(f"{name} {share:.1%}" for name, share in self.probabilities.items())
        return "; ".join([*self.verdicts, likeliest or "-"])


class Classification(Task[Predictions]):
    RESULT, MISTAKES = TrainResult, Mistakes
    OUTPUT_SCALES = (1.0, 1.25, 1.5, 1.8, 2.2, 2.7)

    def with_head(self, network: Architecture, data: Data) -> Architecture:
        if network.finds_boxes:
            raise DensenasError(
                "This network finds boxes, and these images have one class each. Give images with "
                "boxes, or another network."
            )
        return network.replace(classes=len(data.class_names))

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

    def share_right(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs.argmax(1) == labels).float().mean()

    @torch.no_grad()
    def points_lost(self, floats: Network, rounded: Network, validation: RankLoader) -> float:
        """In top-1, or in the mean probability of the right class if that falls further.

        A hundred images cannot show a loss of one point in their top-1.
        """
        lost, count = torch.zeros(2), 0
        for images, labels in validation.once(32):
            images, labels = images[labels != UNREADABLE], labels[labels != UNREADABLE]
            count += len(labels)
            for sign, network in ((1, floats), (-1, rounded)):
                shares = network(images).softmax(1)
                right = shares.gather(1, labels[:, None]).sum(), (shares.argmax(1) == labels).sum()
                lost += sign * torch.stack(right).cpu()
        return 100 * float(lost.max()) / max(count, 1)

    @torch.no_grad()
    def calibrated(
        self, model: Model, validation: RankLoader | None, counts: Indices
    ) -> tuple[Model, dict[str, Any]]:
        """A lift of the rare classes goes into the classifier's own biases."""
        if validation is None:
            return model, {}
        (logits, labels), fitted = logits_of(model.network, validation), {}
        if (lift := rare_class_lift(logits, labels, counts)) is not None:
            fitted["rare_class_lift"], shift = lift, lifted_by(lift, counts)
            logits, bias = logits + shift, head_of(model.network).get_parameter("linear.bias")
            bias.add_(bias.new_tensor(shift))
        if validation.images.group_count >= TELLING_GROUPS:
            fitted["temperature"] = fit_temperature(logits, labels)
        return replace(model, temperature=fitted.get("temperature", 1.0)), fitted

    def good_class(self, name: str | None, class_names: tuple[str, ...]) -> str:
        if (found := name and class_called(name, class_names)) is None:
            cause = f"There is no class '{name}'" if name else "--max-missed needs the good class"
            raise DensenasError(f"{cause}. Give --good one of {some(class_names)}.")
        return found

    def defect_scores(self, outputs: Tensor, model: Any) -> Tensor:
        shares: Tensor = (outputs.double() / model.temperature).softmax(1)
        return 1 - shares[:, model.class_names.index(model.operating_point.good)]

    def percent_of_each(
        self, predictions: Predictions, members: Sequence[Indices], classes: int
    ) -> Array:
        right = predictions.guesses[:, 0] == predictions.labels
        return np.array([100 * right[rows].mean() for rows in members])

    @torch.no_grad()
    def predict(self, network: Network, loader: RankLoader, model: Any = None) -> Predictions:
        temperature = model.temperature if model else 1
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

    def mistakes(self, predictions: Predictions, images: Images, model: Model) -> Mistakes:
        return find_mistakes(predictions, images, model)

    def sheet(
        self, predictions: Predictions, images: Images, class_names: tuple[str, ...]
    ) -> Iterator[Iterable[str | float]]:
        yield "image", "label", "predicted", "confidence", "correct"
        for row, index in enumerate(images.indices[predictions.positions]):
            label, guess = predictions.labels[row], predictions.guesses[row, 0]
            names = images.store.title(index), class_names[label], class_names[guess]
            yield *names, round(float(predictions.confidence[row]), 4), int(label == guess)

    def answer(
        self, model: Any, image: str, outputs: Tensor, size: tuple[int, int], top: int
    ) -> Classified:
        shares, names = (outputs[0] / model.temperature).softmax(0), model.class_names
        best = {names[i]: float(shares[i]) for i in shares.argsort(descending=True)[: max(top, 1)]}
        return Classified(image=image, label=next(iter(best)), probabilities=best)

    def no_answer(self, image: str, error: str) -> Classified:
        return Classified(image=image, label=None, probabilities={}, error=error)
