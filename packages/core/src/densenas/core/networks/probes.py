"""Random images and weights that behave as real ones do, for checks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.networks.modules import build_network, recompute_norm_statistics
from densenas.core.spaces.architecture import Architecture


def probe_images(architecture: Architecture, count: int, seed: int) -> Tensor:
    """Random images that differ in brightness, contrast and layout, as real ones do."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(count, architecture.channels, *size, generator=generator)

    layout = functional.interpolate(normal(4, 4), architecture.input_size, mode="bilinear")
    return 0.5 * normal(1, 1) + 0.8 * layout + 0.4 * normal(1, 1) * normal(*architecture.input_size)


def random_network(architecture: Architecture, seed: int = 0) -> nn.Sequential:
    """Random weights whose logits depend on the image, unlike those of a fresh network."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        network = build_network(architecture)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                # Branches stay weaker than their shortcuts, and few values die in ReLU. A random
                # network is otherwise chaotic, and amplifies rounding as no trained one does.
                spread = torch.empty_like(module.weight).uniform_(0.7, 1.3)
                module.weight.copy_((0.3 + 0.5 * module.weight) * spread)
                module.bias.normal_(0.5, 0.2)
    recompute_norm_statistics(network, [probe_images(architecture, 16, seed)])
    return network
