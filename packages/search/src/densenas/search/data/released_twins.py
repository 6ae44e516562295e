"""Near twins as release 0.3 found them. The runs that it stored keep their splits by this."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from densenas.search.data.copies import joined
from densenas.search.data.stores import Indices
from densenas.search.data.survey import Survey
from densenas.search.data.twins import cells, is_tiny, unit_length

_TWINS, _CLOSE_TWINS = 0.8, 0.9
_LARGE_SHARE, _LARGE_IMAGES, _MOST_SHARE = 0.1, 20, 0.5


def released_twin_groups(rows: Survey, labels: Indices) -> Indices:
    """Images of one class whose textures correlate, whatever the rest of the set is like."""
    links: dict[float, list[Indices]] = {_TWINS: [], _CLOSE_TWINS: []}
    textures, by_class = (
        rows["texture"] * ~is_tiny(rows)[:, None],
        np.argsort(labels, kind="stable"),
    )
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        for cell in cells(textures, members):
            correlations = (units := unit_length(textures[cell])) @ units.T
            for least, found in links.items():
                parts = connected_components(csr_array(correlations > least), directed=False)[1]
                found.append(np.stack([cell, cell[np.unique(parts, return_index=True)[1][parts]]]))
    count, in_class = len(labels), np.bincount(labels)[labels]
    loose, close = (joined(count, np.hstack(found)) for found in links.values())
    limit = np.minimum(np.maximum(_LARGE_SHARE * in_class, _LARGE_IMAGES), _MOST_SHARE * in_class)
    groups = np.where(np.bincount(loose)[loose] > limit, count + close, loose)
    whole_scene = np.bincount(groups)[groups] > _MOST_SHARE * in_class
    return np.where(whole_scene, 2 * count + np.arange(count), groups)
