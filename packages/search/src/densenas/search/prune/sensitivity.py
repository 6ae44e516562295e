"""How much each change to one layer would cost, as α."""

import numpy as np
from torch import Tensor

from densenas.core.ops.layers import Laterals
from densenas.core.progress import Progress
from densenas.core.spaces.encoding import Array, Choice
from densenas.search.prune.subnets import Subnets
from densenas.search.shared_weights import run_shared
from densenas.train.tasks import Task

# A change that does this share of the median damage is e times less likely than none.
_TEMPERATURE = 0.1
# Softened answers show a change on every image, and not only on the few in doubt.
_SOFTENING = 2.0


def sensitivities(task: Task, subnets: Subnets, whole: Choice, images: Tensor) -> Array:
    """From how far each candidate, in the otherwise whole parent, moves the parent's answers."""
    encoding, uses = subnets.encoding, list(subnets.uses(whole))
    maps, laterals, left_behind = [images], Laterals[Tensor](), []
    for use in uses:
        left_behind.append([*laterals.kept])
        maps.append(run_shared([use], maps[-1], laterals))
    damage: dict[str, Array] = {}
    with Progress("Trying changes", len(whole.ops), "layers") as bar:
        for index, (layer, _) in enumerate(whole.ops, len(subnets.space.fixed)):
            row = damage[subnets.of_layer[layer]] = np.zeros(len(encoding.op_names))
            for op in np.flatnonzero(encoding.allowed[layer]).tolist()[1:]:
                rest = uses[index + 1 :]
                if op != encoding.skip:
                    rest.insert(0, (uses[index][0], encoding.candidates[layer][op].layers[0]))
                x = run_shared(rest, maps[index], Laterals(left_behind[index]))
                row[op] = float(task.divergence(x, maps[-1], _SOFTENING))
            bar.update()
    rows = np.array([damage[subnets.of_layer[n]] for n in range(len(encoding.candidates))])
    unit = _TEMPERATURE * max(float(np.median([0.0, *rows[rows > 0]])), 1e-6)
    alpha: Array = -np.minimum(rows / unit, 100.0)
    return alpha
