"""Folding each of a network's norms into its convolution."""

import copy

import torch
from torch import nn

from densenas.core.graphs.weights import Floats, Weights
from densenas.core.networks.modules import ConvNorm
from densenas.core.ops.primitives import Conv, Linear


def folded_weights(network: nn.Module) -> Weights:
    """A network's weights, as it computes in evaluation mode."""

    @torch.no_grad()
    def fold(path: str, spec: Conv | Linear) -> tuple[Floats, Floats]:
        module = network.get_submodule(f"{path}.conv" if isinstance(spec, Conv) else path)
        weight = module.get_parameter("weight").cpu().double()
        if isinstance(spec, Conv) and spec.norm:
            norm = copy.deepcopy(network.get_submodule(f"{path}.norm")).cpu()
            variance = norm.get_buffer("running_var").double() + norm.eps  # type: ignore[operator]
            scale = norm.get_parameter("weight") / variance.sqrt()
            weight = weight * scale.view(-1, 1, 1, 1)
            bias = norm.get_parameter("bias") - norm.get_buffer("running_mean") * scale
        else:
            bias = module.get_parameter("bias")
        return weight.float().cpu().numpy(), bias.detach().float().cpu().numpy()

    return fold


def with_norms_folded(network: nn.Module) -> nn.Module:
    """A copy for evaluation alone, which runs faster."""
    network = copy.deepcopy(network).eval()
    for module in [*network.modules()]:
        if isinstance(module, ConvNorm) and module.norm is not None:
            module.conv, module.norm = nn.utils.fuse_conv_bn_eval(module.conv, module.norm), None
    return network
