"""The expected cost of α and β, and the loss on it."""

import math

import torch
from torch import Tensor

from densenas.core.spaces.encoding import Costs, Encoding


def log_probabilities(encoding: Encoding, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """ln w [layer, op] and ln p [edge]. An edge competes with the others leaving its source."""
    log_w = alpha.masked_fill(torch.from_numpy(~encoding.allowed), -math.inf).log_softmax(1)
    rivals = torch.from_numpy(encoding.sources[:, None] == encoding.sources)
    return log_w, beta - torch.where(rivals, beta, -math.inf).logsumexp(1)


def local_cost(encoding: Encoding, costs: Costs, w: Tensor, p: Tensor) -> Tensor:
    """Every stacking layer, and every head times its p, whether or not a path reaches it."""
    layers, heads = (w * torch.from_numpy(costs.ops)).sum(1), len(encoding.heads)
    on_edges = p[list(encoding.heads)] @ layers[:heads] + p @ torch.from_numpy(costs.edges)
    return costs.fixed + on_edges + layers[heads:].sum()


def cost_loss(cost: Tensor, weight: float, base: float) -> Tensor:
    return weight * cost.log() / math.log(base)


def chained_cost(encoding: Encoding, costs: Costs, w: Tensor, p: Tensor) -> Tensor:
    """The mean cost of architectures drawn from w and p.

    C(i) = Σⱼ p(i→j)·(what the edge commits to + C(j)) is a triangular system, solved in one go.
    """
    layers = (w * torch.from_numpy(costs.ops)).sum(1)
    per_edge = torch.from_numpy(costs.edges) + torch.from_numpy(encoding.incidence) @ layers
    sources, targets = torch.from_numpy(encoding.sources), torch.from_numpy(encoding.targets)
    system = torch.eye(encoding.tail + 1, dtype=p.dtype).index_put((sources, targets), -p, True)
    own = p.new_zeros(encoding.tail + 1).index_add(0, sources, p * per_edge)
    onward: Tensor = torch.linalg.solve_triangular(system, own[:, None], upper=True)
    return costs.fixed + onward[0, 0]
