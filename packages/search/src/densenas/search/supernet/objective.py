"""The expected cost of α and β, and the loss on it."""

import math

import torch
from torch import Tensor

from densenas.core.layout import Costs, Layout


def log_probabilities(layout: Layout, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """ln w [layer, op] and ln p [edge]. An edge competes with the others leaving its source."""
    log_w = alpha.masked_fill(torch.from_numpy(~layout.allowed), -math.inf).log_softmax(1)
    rivals = torch.from_numpy(layout.sources[:, None] == layout.sources)
    return log_w, beta - torch.where(rivals, beta, -math.inf).logsumexp(1)


def local_cost(layout: Layout, costs: Costs, w: Tensor, p: Tensor) -> Tensor:
    """Every stacking layer, and every head times its p, whether or not a path reaches it."""
    layers, heads = (w * torch.from_numpy(costs.ops)).sum(1), len(layout.heads)
    on_edges = p[list(layout.heads)] @ layers[:heads] + p @ torch.from_numpy(costs.edges)
    return costs.fixed + on_edges + layers[heads:].sum()


def cost_loss(cost: Tensor, weight: float, base: float) -> Tensor:
    return weight * cost.log() / math.log(base)
