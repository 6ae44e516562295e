"""A trained model's answers for image files."""

from collections.abc import Iterable
from pathlib import Path

import torch

from densenas.core.files import Record, StrPath
from densenas.core.model import Model
from densenas.core.run import load_model
from densenas.search.data.decoding import UnreadableImageError, decode, evaluation_box, resized


class Classified(Record):
    """`probabilities` holds the likeliest classes, best first. An unreadable image has `error`."""

    image: str
    label: str | None
    probabilities: dict[str, float]
    error: str | None = None


@torch.no_grad()
def classify(model: Model | StrPath, images: Iterable[StrPath], top: int = 5) -> list[Classified]:
    """Classify image files.

    Args:
        model: A model, its file or its run.
        images: The files.
        top: How many classes to list for each.

    Returns:
        An answer for each file, in order. An unreadable file has an `error`.

    Raises:
        DensenasError: The model is missing or damaged.
    """
    model = model if isinstance(model, Model) else load_model(model)
    settings, names = model.preprocessing, model.class_names
    results = []
    for path in map(str, images):
        try:
            image = decode(Path(path), path, None, settings.pixel_range)
        except UnreadableImageError as error:
            results.append(Classified(image=path, label=None, probabilities={}, error=str(error)))
            continue
        pixels = torch.tensor(resized(image, settings, evaluation_box(image, settings))) / 255
        values = (pixels - torch.tensor(settings.mean)) / torch.tensor(settings.std)
        shares = (model.network(values.permute(2, 0, 1)[None])[0] / model.temperature).softmax(0)
        best = {names[i]: float(shares[i]) for i in shares.argsort(descending=True)[: max(top, 1)]}
        results.append(Classified(image=path, label=next(iter(best)), probabilities=best))
    return results
