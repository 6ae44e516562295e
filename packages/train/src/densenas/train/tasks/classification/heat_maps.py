"""Where in an image a classifier saw one class and not another (Jiang et al., 2021)."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from densenas.core.networks.model import Model
from densenas.data.batches.loader import network_input

_SIDE_PX = 256
_HOT = (255, 40, 0)


@torch.enable_grad()
def heat(model: Model, image: Image.Image, seen: int, rather_than: int) -> Tensor:
    """From 0 to 1, for each pixel of the network's input. Finer maps sharpen the last one."""
    taps, maps = model.architecture.whole.novelty_taps, []
    device = next(model.network.parameters()).device
    x = network_input(image, model.preprocessing).to(device).requires_grad_()
    [logits] = model.network(x, lambda number, each: maps.append(each) if number in taps else None)
    total = x.new_zeros(x.shape[2:])
    gradients = torch.autograd.grad(logits[seen] - logits[rather_than], maps)
    for each, gradient in zip(maps, gradients, strict=True):
        share = (each.detach() * gradient).sum(1, keepdim=True).relu()
        total += functional.interpolate(
            share / (share.max() + 1e-12), total.shape, mode="bilinear"
        )[0, 0]
    return (total / (total.max() + 1e-12)).cpu()


def heat_map(model: Model, image: Image.Image, seen: int, rather_than: int) -> Image.Image:
    """The image in grey, and red where the heat is."""
    shape = [max(1, _SIDE_PX * side // max(image.size)) for side in image.size]
    grey = image.convert("L").resize((shape[0], shape[1])).convert("RGB")
    box = np.multiply(model.preprocessing.box_in(*image.size[::-1]), grey.size * 2)
    left, top, right, bottom = box.round().astype(int).tolist()
    size = max(right - left, 1), max(bottom - top, 1)
    opacity = Image.fromarray((200 * heat(model, image, seen, rather_than) ** 2).byte().numpy())
    grey.paste(_HOT, (left, top), opacity.resize(size, Image.Resampling.BILINEAR))
    return grey
