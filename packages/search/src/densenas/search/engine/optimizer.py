"""One optimiser step on the weights, on the fast path. Nothing here waits for the device."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from densenas.core.errors import DensenasError
from densenas.search.data.decoder import UNREADABLE
from densenas.search.data.feed import Batch
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.recipe import Recipe


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """An unreadable image adds nothing, even when it is the whole batch."""
    total = functional.cross_entropy(
        logits.float(), labels, ignore_index=UNREADABLE, reduction="sum", label_smoothing=smoothing
    )
    return total / len(labels)


def _weight_lr_scale(module: nn.Module, recipe: Recipe) -> float:
    """Adam's steps have one size, and pretrained networks' weights differ widely in theirs."""
    if recipe.weight_rms is None:
        return 1.0
    sizes = [p.detach().square().mean().sqrt() for p in module.parameters() if p.dim() == 4]
    return float(torch.stack(sizes).median()) / recipe.weight_rms


def _make_optimizer(module: nn.Module, recipe: Recipe, fused: bool) -> torch.optim.Optimizer:
    apart = recipe.classifier_lr_scale != 1 or recipe.norm_lr_scale != 1 or recipe.weight_rms
    members: dict[tuple[bool, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in module.named_parameters():
        decays = parameter.dim() > 1 or recipe.decay_norms
        members[bool(apart) and "linear" in name, not decays].append(parameter)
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
        dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype`, the module runs in mixed precision."""
        parts = recipe.accumulate * ranks.size
        if recipe.batch_size % parts or recipe.batch_size < 2 * parts:
            raise DensenasError(
                f"A batch of {recipe.batch_size} does not split into {parts} equal parts of 2 or "
                f"more ({ranks.size} ranks, --accumulate {recipe.accumulate}). Change --batch-size."
            )
        self.recipe, self.ranks = recipe, ranks
        # From the images, their logits and the loss on the labels, to the loss that is minimised.
        self.objective: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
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

    def losses(self, forward: Callable[[Tensor], Tensor], batch: Batch) -> Iterator[Tensor]:
        """Each accumulated part's share of the batch's loss."""
        parts = self.recipe.accumulate
        for images, labels in zip(batch[0].chunk(parts), batch[1].chunk(parts), strict=True):
            with torch.autocast("cuda", self.dtype) if self.dtype else nullcontext():
                logits = forward(images)
            loss = cross_entropy(logits, labels, self.recipe.label_smoothing)
            loss = self.objective(images, logits, loss) if self.objective else loss
            yield loss / parts

    def step(self, forward: Callable[[Tensor], Tensor], batch: Batch, lr: float) -> Tensor:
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
