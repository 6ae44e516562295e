"""What a model got wrong, with thumbnails, so that a report does not need the data."""

from collections import Counter
from functools import cache
from typing import ClassVar

import numpy as np

from densenas.core.networks.model import Model
from densenas.core.storage.records import Document, Record, added
from densenas.data.files.image_files import as_jpeg
from densenas.data.sets.images import Images
from densenas.train.tasks.classification.heat_maps import heat_map
from densenas.train.tasks.classification.scores import Predictions

_CONFIDENT, _PAIRS, _OF_EACH_PAIR = 12, 6, 4
_THUMBNAIL_PX = 512


class Mistake(Record):
    """`thumbnail` and `heat_map` are JPEGs, in Base64."""

    image: str
    label: str
    taken_for: str
    confidence: float
    thumbnail: str
    heat_map: str = added("")


class ConfusedPair(Record):
    """`count` is how often either class was taken for the other."""

    classes: tuple[str, str]
    count: int
    examples: tuple[Mistake, ...]


class Mistakes(Document):
    FORMAT: ClassVar[str] = "densenas-mistakes"

    confident: tuple[Mistake, ...]
    pairs: tuple[ConfusedPair, ...]


def find_mistakes(predictions: Predictions, images: Images, model: Model) -> Mistakes:
    names, labels, guesses = model.class_names, predictions.labels, predictions.guesses[:, 0]
    wrong = [row for row in np.argsort(-predictions.confidence) if labels[row] != guesses[row]]

    @cache
    def shown(row: int) -> Mistake:
        index = images.indices[predictions.positions[row]]
        image = images.store.frame(index, model.preprocessing.pixel_range).copy()
        heat = heat_map(model, image, guesses[row], labels[row])
        image.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
        return Mistake(
            image=images.store.title(index),
            label=names[labels[row]],
            taken_for=names[guesses[row]],
            confidence=predictions.confidence[row],
            thumbnail=as_jpeg(image),
            heat_map=as_jpeg(heat),
        )

    pair_of = {row: tuple(sorted((labels[row], guesses[row]))) for row in wrong}
    pairs = [
        ConfusedPair(
            classes=(names[pair[0]], names[pair[1]]),
            count=count,
            examples=tuple(map(shown, [r for r in wrong if pair_of[r] == pair][:_OF_EACH_PAIR])),
        )
        for pair, count in Counter(pair_of.values()).most_common(_PAIRS)
    ]
    return Mistakes(confident=tuple(map(shown, wrong[:_CONFIDENT])), pairs=tuple(pairs))
