"""A checkpoint's own head of several layers, on its network's last feature map."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.modules import LayerModule
from densenas.core.sources.pretrained.base import Pretrained
from densenas.core.sources.pretrained.checkpoint import BESIDE


class _MaxAndMean(nn.Module):
    """fastai's pooling, in place of that which ends `tail`."""

    def __init__(self, tail: LayerModule) -> None:
        super().__init__()
        self.tail, tail.nodes = tail, tail.nodes[:-1]

    def forward(self, x: Tensor) -> Tensor:
        x = self.tail(x)
        return torch.cat([x.amax((2, 3)), x.mean((2, 3))], 1)


def _layer(tensors: Mapping[str, Tensor], width: int) -> nn.Module:
    layer: nn.Module = nn.BatchNorm1d(width)
    if "running_mean" not in tensors:
        layer = nn.Linear(width, len(tensors["weight"]), "bias" in tensors)
    layer.load_state_dict(dict(tensors))
    return layer


def _follows(name: str, before: str) -> bool:
    """Whether their numbers in a `Sequential` leave no room for an activation between them."""
    number, earlier = (each.rpartition(".")[2] for each in (name, before))
    return number.isdecimal() and earlier.isdecimal() and int(number) == int(earlier) + 1


def with_own_head(found: Pretrained, model: Model) -> nn.Module:
    """Linear layers and batch norms are read. Weights do not show an activation, so it is ReLU."""
    if not (head := found.own_head):
        raise DensenasError(
            f"{found.name} has no classifier. It can only be a --space, or serve "
            "`search train --init`."
        )
    *layers, tail, _ = model.network
    assert isinstance(tail, LayerModule)
    width = model.architecture.segments[-1].input.channels
    first = next(iter(head.values())).get("weight", torch.empty(0))
    doubled = first.shape[-1:] == (2 * width,) and tail.nodes[-1].primitive == "pool"
    layers += [_MaxAndMean(tail) if doubled else tail, nn.Flatten()]
    width, before, is_due = width * (1 + doubled), "", False
    is_numbered = all(name.rpartition(".")[2].isdecimal() for name in head)
    try:
        # Without numbers, layers may run in any order, or not at all.
        is_plain = is_numbered or all("running_mean" not in own for own in head.values())
        if not is_plain or len({name.rpartition(".")[0] for name in head}) > 1:
            raise LookupError
        with torch.random.fork_rng(devices=[]):
            for name, tensors in head.items():
                is_linear = isinstance(layer := _layer(tensors, width), nn.Linear)
                if is_due and not _follows(name, before):
                    layers, is_due = [*layers, nn.ReLU()], False
                layers.append(layer)
                width, before, is_due = len(tensors["weight"]), name, is_due or is_linear
    except (LookupError, RuntimeError):
        names = ", ".join(f"'{name.removeprefix(BESIDE)}'" for name in head)
        raise DensenasError(
            f"The head of {found.name} cannot be read: the weights of {names} do not show how "
            "they are connected. Export the model to ONNX, and give that file."
        ) from None
    if any(isinstance(layer, nn.ReLU) for layer in layers):
        log.warning(
            "%s has a head of several layers, and is taken to have ReLU between them. If it has "
            "another activation, export it to ONNX and give that file.",
            found.name,
        )
    # One logit is the second class's lead over the first.
    return nn.Sequential(*layers, nn.ConstantPad1d((int(width == 1), 0), 0)).eval()
