"""One optimiser step on the weights, and its precision. Nothing here waits for the device."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import half_dtypes
from densenas.core.ops.detector import NECK
from densenas.data.batches.loader import Batch
from densenas.train.engine.distributed import Distributed, RankLoader
from densenas.train.engine.recipe import Recipe

# From images, the outputs for them and their labels, to the loss that is minimised.
Objective = Callable[[Tensor, Any, Tensor], Tensor]
# Of how much the outputs vary from image to image.
_MOST_ERROR = 0.05


@torch.no_grad()
def training_dtype(
    forward: Callable[[Tensor], Tensor], loader: RankLoader, recipe: Recipe
) -> torch.dtype | None:
    """FP16 unless it overflows, then BF16 unless it is too coarse, and else None for FP32."""
    if not (dtypes := half_dtypes(loader.ranks.device) * recipe.mixed_precision):
        return None

    def measured() -> torch.dtype | None:
        images = next(loader.shuffled(recipe.batch_size, recipe.seed))[0].chunk(recipe.accumulate)[
            0
        ]
        expected = forward(images)
        spread = (expected - expected.mean(0)).norm()
        for dtype in dtypes:
            with torch.autocast("cuda", dtype):
                if (forward(images).float() - expected).norm() <= _MOST_ERROR * spread:
                    return dtype
        return None

    dtype = loader.ranks.decide(measured)
    name = str(dtype or torch.float32).removeprefix("torch.")
    log.info("Of the precisions that keep this network's answers, %s is the quickest.", name)
    return dtype


def _is_new(name: str) -> bool:
    """Whether that parameter is one of a head or a neck, which no pretrained network brings."""
    return "linear" in name or NECK in name


def _weight_lr_scale(module: nn.Module, recipe: Recipe) -> float:
    """Adam's steps have one size, and pretrained networks' weights differ widely in theirs."""
    if recipe.weight_rms is None:
        return 1.0
    kernels = (p for name, p in module.named_parameters() if p.dim() == 4 and not _is_new(name))
    sizes = [p.detach().square().mean().sqrt() for p in kernels]
    return float(torch.stack(sizes).median()) / recipe.weight_rms


def _make_optimizer(module: nn.Module, recipe: Recipe, fused: bool) -> torch.optim.Optimizer:
    apart = recipe.classifier_lr_scale != 1 or recipe.norm_lr_scale != 1 or recipe.weight_rms
    members: dict[tuple[bool, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in module.named_parameters():
        decays = parameter.dim() > 1 or recipe.decay_norms
        members[bool(apart) and _is_new(name), not decays].append(parameter)
    in_body = _weight_lr_scale(module, recipe), recipe.norm_lr_scale
    groups = [
        {
            "params": members[classifier, spared],
            "lr_scale": recipe.classifier_lr_scale if classifier else in_body[spared],
            "weight_decay": 0.0 if spared else recipe.weight_decay,
        }
        for classifier in ((False, True) if apart else (False,))
        for spared in (False, True)
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, recipe.lr, (recipe.momentum, 0.999), fused=fused)
    sgd = torch.optim.SGD(groups, recipe.lr, recipe.momentum, nesterov=recipe.nesterov, fused=fused)
    # The fused kernel cannot mix parameters that have had a step with ones that have not.
    for parameter in module.parameters():
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


class WeightOptimizer:
    """A supernet uses other weights in every step, so its gradients are averaged here.

    A module that is wrapped in `DistributedDataParallel` averages its own.
    """

    def __init__(
        self,
        module: nn.Module,
        recipe: Recipe,
        ranks: Distributed,
        objective: Objective,
        dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype`, the module runs in mixed precision."""
        parts = recipe.accumulate * ranks.size
        if recipe.batch_size % parts or recipe.batch_size < 2 * parts:
            raise DensenasError(
                f"A batch of {recipe.batch_size} does not split into {parts} equal parts of 2 or "
                f"more ({ranks.size} ranks, --accumulate {recipe.accumulate}). Change the "
                "training's "
                "--batch-size, which `densenas run` calls --train-batch-size."
            )
        self.recipe, self.ranks, self._objective = recipe, ranks, objective
        self._parallel = module if isinstance(module, DistributedDataParallel) else None
        self.parameters = list(module.parameters())
        self.optimizer = _make_optimizer(module, recipe, ranks.device.type in ("cpu", "cuda"))
        self.dtype = dtype
        self.scaler = torch.GradScaler(enabled=self.dtype == torch.float16)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """No gradients for the weights, which saves their time and their saved inputs."""
        for parameter in self.parameters:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in self.parameters:
                parameter.requires_grad = True

    def losses(self, forward: Callable[[Tensor], Any], batch: Batch) -> Iterator[Tensor]:
        """Each accumulated part's share of the batch's loss."""
        parts = self.recipe.accumulate
        for images, labels in zip(batch[0].chunk(parts), batch[1].chunk(parts), strict=True):
            with torch.autocast("cuda", self.dtype) if self.dtype else nullcontext():
                outputs = forward(images)
            yield self._objective(images, outputs, labels) / parts

    def step(self, forward: Callable[[Tensor], Any], batch: Batch, lr: float) -> Tensor:
        total = batch[0].new_zeros(())
        losses = self.losses(forward, batch)
        for remaining in reversed(range(self.recipe.accumulate)):
            with self._parallel.no_sync() if self._parallel and remaining else nullcontext():
                loss = next(losses)
                self.scaler.scale(loss).backward()
            total += loss.detach()
        used = [parameter for parameter in self.parameters if parameter.grad is not None]
        if self._parallel is None:
            self.ranks.average(parameter.grad for parameter in used if parameter.grad is not None)
        if self.recipe.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(used, self.recipe.clip_norm, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)  # Older checkpoints have none.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for parameter in used:
            parameter.grad = None
        return total

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        # The fused kernels need the layout of the weights, and another machine may have saved this.
        for parameter, kept in self.optimizer.state.items():
            for name, values in kept.items():
                if values.dim() == 4:
                    kept[name] = torch.empty_like(parameter).copy_(values)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
