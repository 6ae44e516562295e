"""α and β: drawing pairs of ops from them, updating them, and steering them to a cost.

They are a few hundred numbers, and stay on the host, where sampling needs them.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Array, Costs, Encoding

_BETAS, _EPS = (0.5, 0.999), 1e-8
Mask = NDArray[np.bool_]


class ArchParams:
    def __init__(self, encoding: Encoding, lr: float, weight_decay: float) -> None:
        self.encoding, self.lr, self.weight_decay = encoding, lr, weight_decay
        # Rows: the logits, α then β; Adam's two moments; each logit's number of updates.
        self.state = np.zeros((4, encoding.allowed.size + len(encoding.edges)))
        self.alpha = self.state[0, : encoding.allowed.size].reshape(encoding.allowed.shape)
        self.beta = self.state[0, encoding.allowed.size :]

    def distribution(self) -> Distribution:
        return Distribution(self.encoding, self.alpha, self.beta)

    def leaves(self) -> tuple[Tensor, Tensor]:
        return tuple(torch.tensor(v, requires_grad=True) for v in (self.alpha, self.beta))  # type: ignore[return-value]

    def draw_pairs(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """Two ops for each layer, from w without replacement. A lone op is paired with itself."""
        keys = self.distribution().log_w + rng.gumbel(size=self.alpha.shape)
        pairs = np.argsort(-keys, axis=1)[:, :2]
        return np.where(np.take_along_axis(self.encoding.allowed, pairs, 1), pairs, pairs[:, :1])

    def update(self, alpha_grad: Array, beta_grad: Array, ops: Mask, edges: Mask) -> None:
        """An Adam step on the sampled `ops` and `edges` alone.

        Each layer's pair is then shifted back to its old total, so that every op which was not
        sampled keeps its probability.
        """
        rows = ops.any(1)

        def pair_totals() -> Array:
            totals: Array = np.logaddexp.reduce(np.where(ops, self.alpha, -np.inf)[rows], axis=1)
            return totals

        before = pair_totals()
        mask = np.concatenate([ops.ravel(), edges])
        values, mean, square, steps = self.state[:, mask]
        grad = np.concatenate([alpha_grad.ravel(), beta_grad])[mask] + self.weight_decay * values
        steps = steps + 1
        mean = _BETAS[0] * mean + (1 - _BETAS[0]) * grad
        square = _BETAS[1] * square + (1 - _BETAS[1]) * grad**2
        size = np.sqrt(square / (1 - _BETAS[1] ** steps)) + _EPS
        values = values - self.lr * mean / (1 - _BETAS[0] ** steps) / size
        self.state[:, mask] = values, mean, square, steps
        self.alpha[rows] += ops[rows] * (before - pair_totals())[:, None]

    def steer(self, costs: Costs, target: float) -> None:
        """Move to the nearest distribution whose mean cost is `target`.

        This is an exponentiated-gradient step on the cost, with its size solved for: no weight has
        to be tuned to the batch size or the length of the schedule.
        """
        now = self.distribution()
        steered = now.tilt(costs, now.strength_for(costs, target))
        self.alpha[:] = np.where(self.encoding.allowed, steered.log_w, 0)
        self.beta[:] = steered.log_p


def scaled_lr(architecture_steps: int) -> float:
    """Noise moves a logit by about lr·√steps, so this keeps that the same on any schedule."""
    return 0.4 / math.sqrt(max(architecture_steps, 16))


def decidedness(distribution: Distribution) -> tuple[float, float]:
    """For α and for β: 0 when uniform, 1 when certain. Choices count as often as they are met."""
    encoding, usage = distribution.encoding, distribution.edge_usage()
    visits = usage @ encoding.incidence
    op_entropy = -(distribution.w * np.where(encoding.allowed, distribution.log_w, 0)).sum(1)
    fan_out = np.bincount(encoding.sources)[encoding.sources]
    pairs = [
        (visits @ op_entropy, visits @ np.log(encoding.allowed.sum(1))),
        (-usage @ distribution.log_p, usage @ np.log(fan_out)),
    ]
    of_ops, of_edges = (float(1 - entropy / most) if most > 0 else 1.0 for entropy, most in pairs)
    return of_ops, of_edges
