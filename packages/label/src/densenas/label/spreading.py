"""Label propagation (Zhou et al., 2004), and the choice of images to label, on fixed features."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from scipy.sparse import csr_array, diags_array

from densenas.core.graphs.weights import Floats
from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask

_NEIGHBOURS, _ALPHA, _ROUNDS = 10, 0.9, 40
_RIDGE = 1.0
# An image is far if it has less than this share of the similarity that labelled ones have.
_FAR_SHARE = 0.45
_PAIRS_AT_ONCE, _MOST_CLUSTERED = 2**25, 10_000


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9))


def centred(rows: Floats) -> Floats:
    """And of unit length, so that what all images share does not count."""
    return _unit(_unit(rows) - _unit(rows).mean(0))


def _nearest(rows: Floats, others: Floats, count: int) -> tuple[Floats, Indices]:
    """The cosines and the numbers of the `others` nearest to each row. Memory stays linear."""

    def in_parts() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for part in torch.from_numpy(rows).split(max(1, _PAIRS_AT_ONCE // len(others))):
            yield (part @ torch.from_numpy(others).T).topk(min(count, len(others)))

    cosines, numbers = (torch.cat(each).numpy() for each in zip(*in_parts(), strict=True))
    return cosines, numbers


def far_from(labelled: Floats, rows: Floats) -> Mask:
    """Whether each row is out-of-distribution: junk, or of a class that nobody has named."""
    known = _unit(labelled)
    usual = np.median(_nearest(known, known, 2)[0][:, -1])
    return np.asarray(_nearest(_unit(rows), known, 1)[0][:, 0] < _FAR_SHARE * usual)


def _graph(rows: Floats) -> csr_array:
    cosines, numbers = (each[:, 1:] for each in _nearest(rows, rows, 1 + _NEIGHBOURS))
    owners = np.repeat(np.arange(len(rows)), numbers.shape[1])
    links = csr_array((cosines.clip(0).ravel() ** 3, (owners, numbers.ravel())), [len(rows)] * 2)
    scales = diags_array((links := links + links.T).sum(1).clip(1e-9) ** -0.5)
    return scales @ links @ scales


def _probe(rows: Floats, wanted: Floats) -> Floats:
    """The weights of a ridge regression."""
    system = rows.T @ rows + _RIDGE * np.eye(rows.shape[1], dtype=np.float32)
    return np.asarray(np.linalg.solve(system, rows.T @ wanted), np.float32)


def _shares(scores: Floats) -> Floats:
    positive = scores.clip(0) + 1e-12
    return np.asarray(positive / positive.sum(1, keepdims=True), np.float32)


def spread(labelled: Floats, labels: Indices, rows: Floats) -> Floats:
    """[row, class]: how well each class fits. They add up to 1.

    Labels flow along each image's nearest neighbours. A linear probe on the result then smooths
    it, and reaches the images that no path leads to.
    """
    every, known = centred(np.concatenate([labelled, rows])), len(labels)
    seeds = np.zeros((len(every), labels.max() + 1), np.float32)
    seeds[np.arange(known), labels] = 1
    graph, flowed = _graph(every), seeds
    for _ in range(_ROUNDS):
        flowed = _ALPHA * (graph @ flowed) + seeds
    # A class whose labels lie in a dense place would otherwise take its neighbours' images too.
    flowed = _shares(flowed * seeds.sum(0) / flowed.sum(0).clip(1e-9))
    flowed[:known] = seeds[:known]
    return _shares(every[known:] @ _probe(every, flowed))


def margins(labelled: Floats, labels: Indices, rows: Floats) -> Floats:
    """How far each row's best class leads its next, by a linear probe on the labels alone.

    Spreading would be sure of a whole cluster that no label lies in.
    """
    every, known = centred(np.concatenate([labelled, rows])), len(labels)
    wanted = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    ranked = np.sort(every[known:] @ _probe(every[:known], wanted), 1)
    return np.asarray(ranked[:, -1] - ranked[:, -2])


def typical(rows: Floats, count: int) -> Indices:
    """The rows nearest to the centres of so many clusters."""
    if len(rows) <= count:
        return np.arange(len(rows))
    rng = np.random.default_rng(0)
    some = rng.permutation(len(rows))[: max(_MOST_CLUSTERED, count)]
    with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its centre.
        centres = kmeans2(rows[some], count, 20, minit="++", seed=rng)[0]
    found: dict[int, None] = {}
    for ranked in _nearest(_unit(centres).astype(np.float32), rows, count)[1].tolist():
        found[next(number for number in ranked if number not in found)] = None
    return np.array([*found])
