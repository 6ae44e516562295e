"""Fitting a linear layer without training it."""

import torch
from torch import Tensor


def ridge(features: Tensor, targets: Tensor, strength: float = 0.3) -> tuple[Tensor, Tensor]:
    """The weight and the bias, by regularised least squares."""
    x, mean = features - features.mean(0), targets.mean(0)
    gram = (x.T @ x).cpu().double()  # Not every device has float64.
    gram.diagonal().add_(strength * gram.diagonal().mean() + 1e-6)
    weight = torch.linalg.solve(gram, (x.T @ (targets - mean)).cpu().double()).T.to(features)
    return weight, mean - weight @ features.mean(0)
