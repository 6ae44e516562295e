"""Weights for the necks that a detector's subnets may end in, from the parent's own neck."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from densenas.core.networks.least_squares import ridge
from densenas.core.networks.modules import LayerModule, run_nodes
from densenas.core.ops.layers import Laterals, Layer
from densenas.core.ops.primitives import Conv, Node
from densenas.core.progress import Progress
from densenas.search.prune.reconstruction import pixel_rows
from densenas.search.prune.subnets import ParentWeights, Subnets, whole_choice
from densenas.search.shared_weights import run_shared
from densenas.train.tasks import Task
from densenas.train.tasks.detection.losses import resized_maps

_RIDGE, _STEPS, _BATCH, _LR = 0.003, 40, 8, 3e-3


class _Guide:
    """What goes into each of the convolutions of the parent's neck, and what comes out."""

    def __init__(self, network: nn.Sequential, images: Tensor) -> None:
        neck = network[-2]
        assert isinstance(neck, LayerModule)
        self.neck, self.inputs, self.outputs = neck, dict[str, Tensor](), dict[str, Tensor]()

        def note(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            self.inputs[name], self.outputs[name] = inputs[0], output

        hooks = [module.register_forward_hook(partial(note, name)) for name, module in neck.items()]
        self.maps: Tensor = network(images)
        for hook in hooks:
            hook.remove()

    def wanted(self, node: Node, merges: bool) -> Tensor:
        """A neck that begins further down must make up for all that came from above."""
        if node.name.endswith("_lateral") and not merges:
            return self.inputs[node.name.replace("_lateral", "_depthwise")]
        return self.outputs[node.name]


def _imitate(weights: ParentWeights, layer: Layer, inputs: list[Tensor], guide: _Guide) -> Tensor:
    """Node by node, towards the first channels of the parent's node of that name."""
    merged = {node.inputs[0] for node in layer.nodes if node.primitive == "merge"}

    def fitted(node: Node, x: Tensor) -> Tensor:
        weight, scale, bias = weights.weights(layer, node)
        assert isinstance(node.primitive, Conv) and scale is not None and bias is not None
        if node.name in guide.neck:
            wanted = guide.wanted(node, node.name in merged)[:, : len(weight)]
            wanted = functional.adaptive_avg_pool2d(wanted, (x.shape[2], x.shape[3]))
            own = next(guide.neck[node.name].parameters())[: len(weight)]
            if node.primitive.depthwise:
                weight.copy_(own)
            else:
                found = ridge(pixel_rows(x), pixel_rows(wanted), _RIDGE)[0]
                # The norm takes over the size of the outputs, and the weights keep the parent's.
                sizes = own.flatten(1).norm(dim=1) / found.norm(dim=1).clamp_min(1e-12)
                weight.copy_((found * sizes[:, None])[..., None, None])
            scale.copy_(wanted.std((0, 2, 3)))
            bias.copy_(wanted.mean((0, 2, 3)))
        return weights.run_node(layer, node, x)

    return run_nodes(layer.nodes, inputs[0], fitted, inputs[1:])


def _practise(
    task: Task, uses: list[tuple[ParentWeights, Layer]], inputs: list[Tensor], maps: Tensor
) -> None:
    """Least squares spends itself on the background, so a few steps follow on what is found."""
    parameters = [p for weights, _ in uses for p in weights.parameters()]
    optimizer = torch.optim.Adam(parameters, _LR)
    batches = [*zip(*(each.split(_BATCH) for each in (maps, *inputs)), strict=True)]
    for step in range(_STEPS):
        wanted, x, *laterals = batches[step % len(batches)]
        optimizer.param_groups[0]["lr"] = _LR * min((step + 1) / 4, 1 - step / _STEPS)
        with torch.enable_grad():
            task.divergence(run_shared(uses, x, Laterals(laterals[::-1])), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def fit_necks(
    task: Task,
    subnets: Subnets,
    routes: Sequence[Sequence[int]],
    images: Sequence[Tensor],
    network: nn.Sequential,
    rectified: bool,
) -> None:
    """Each imitates the parent's `network`. So does its own neck, if its trunk is `rectified`."""
    networks = [list(subnets.uses(whole_choice(subnets.encoding, route))) for route in routes]
    x, laterals, exits = torch.cat([*images]), Laterals[Tensor](), {}
    guide = _Guide(network, x)
    for depth, use in enumerate(networks[0][:-2], 1):
        x = run_shared([use], x, laterals)
        if any(len(each) == depth + 2 for each in networks):
            exits[depth] = [x, *laterals.kept[::-1]]
    with Progress("Fitting necks", len(networks), "necks") as bar:
        for *trunk, (weights, neck), head in networks[not rectified :]:
            inputs = exits[len(trunk)][: 1 + neck.lateral_count]
            features = _imitate(weights, neck, inputs, guide)
            wanted = resized_maps(guide.maps, *features.shape[2:])
            fitted = ridge(pixel_rows(features), pixel_rows(wanted), _RIDGE)
            for parameter, values in zip(head[0].parameters(), fitted, strict=True):
                parameter.copy_(values.view_as(parameter))
            _practise(task, [(weights, neck), head], inputs, guide.maps)
            bar.update()
