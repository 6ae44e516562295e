"""How much each change to one layer would cost, as α."""

import numpy as np
from torch import Tensor

from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Array, Choice
from densenas.search.prune.parts import Parts
from densenas.train.tasks import Task

# A change that does this share of the median damage is e times less likely than none.
_TEMPERATURE = 0.1
# Softened answers show a change on every image, and not only on the few in doubt.
_SOFTENING = 2.0


def sensitivities(task: Task, parts: Parts, whole: Choice, images: Tensor) -> Array:
    """From how far each candidate, in the otherwise whole parent, moves the parent's answers."""
    encoding, uses = parts.encoding, list(parts.uses(whole))
    maps = [images]
    for weights, one in uses:
        maps.append(weights(maps[-1], one))
    damage: dict[str, Array] = {}
    with Progress("Trying changes", len(whole.ops), "layers") as bar:
        for index, (layer, _) in enumerate(whole.ops, len(parts.space.fixed)):
            row = damage[parts.of_layer[layer]] = np.zeros(len(encoding.op_names))
            for op in np.flatnonzero(encoding.allowed[layer]).tolist()[1:]:
                x = maps[index]
                if op != encoding.skip:
                    x = uses[index][0](x, encoding.candidates[layer][op].layers[0])
                for weights, one in uses[index + 1 :]:
                    x = weights(x, one)
                row[op] = float(task.divergence(x, maps[-1], _SOFTENING))
            bar.update()
    rows = np.array([damage[parts.of_layer[n]] for n in range(len(encoding.candidates))])
    unit = _TEMPERATURE * max(float(np.median([0.0, *rows[rows > 0]])), 1e-6)
    alpha: Array = -np.minimum(rows / unit, 100.0)
    return alpha
