"""The two phases: weight steps alone for a third, and then architecture steps between them."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.spaces.encoding import Choice, Costs, Encoding
from densenas.data.batches.loader import Batch, evaluation_batch_size
from densenas.search.select.viterbi import likeliest
from densenas.search.settings import SearchSettings
from densenas.search.supernet.arch_params import ArchParams, decidedness, scaled_lr
from densenas.search.supernet.blocks import Ops, Supernet
from densenas.search.supernet.latency_loss import (
    chained_cost,
    cost_loss,
    local_cost,
    log_probabilities,
)
from densenas.train.engine.distributed import RankLoader
from densenas.train.engine.failures import NOT_FINITE
from densenas.train.engine.optimizer import WeightOptimizer, training_dtype
from densenas.train.tasks import Task

# Two ops a layer, without weight gradients, in units of one weight step.
_ARCHITECTURE_STEP_WORK = 1.4


class SupernetTrainer:
    """`target` is the resolved (low, high) cost, or None under a fixed λ."""

    def __init__(
        self,
        task: Task,
        encoding: Encoding,
        costs: Costs,
        loaders: tuple[RankLoader, RankLoader],
        settings: SearchSettings,
        target: tuple[float, float] | None,
        total_steps: int,
    ) -> None:
        self.encoding, self.costs, self.settings, self.target = encoding, costs, settings, target
        self._task, (self.loader, self.validation) = task, loaders
        self.ranks, self.total_steps = self.loader.ranks, total_steps
        self.steps_per_epoch = self.loader.steps_per_epoch(settings.batch_size)
        architecture_steps = self._architecture_steps_before(total_steps)
        lr = settings.arch_lr or scaled_lr(architecture_steps)
        self.arch_params = ArchParams(encoding, lr, settings.arch_weight_decay)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.supernet = self.ranks.place(Supernet(encoding, settings))
        any_network = self.arch_params.distribution().sample(np.random.default_rng(0))
        dtype = training_dtype(
            partial(self.supernet.run_choice, choice=any_network), self.loader, settings
        )
        self.optimizer = WeightOptimizer(
            self.supernet,
            settings,
            self.ranks,
            lambda _, outputs, labels: task.loss(outputs, labels, settings.label_smoothing),
            dtype,
        )
        # How far the data and the cost have each pulled on α, for the diagnosis.
        self.pulls = np.zeros((2, *encoding.allowed.shape))
        self._steer()
        self._decided_at_start = np.array(decidedness(self.arch_params.distribution()))

    def work_before(self, step: int) -> float:
        return step + _ARCHITECTURE_STEP_WORK * self._architecture_steps_before(step)

    def describe(self, seen: dict[str, float]) -> str:
        return (
            f"the training loss is {seen['loss']:.3f}, and the likeliest network gets "
            f"{seen['top1']:.0f}% of a validation batch right"
        )

    def _architecture_steps_before(self, step: int) -> int:
        settings = self.settings
        weights_only = int(settings.weights_only_fraction * self.total_steps)
        alternating = max(0, step - weights_only)
        if settings.arch_every:
            return math.ceil(alternating / settings.arch_every)
        per_epoch = self.validation.steps_per_epoch(settings.batch_size)
        epochs, rest = divmod(self.total_steps - weights_only, self.steps_per_epoch)
        if alternating > epochs * self.steps_per_epoch:
            # A last, partial epoch gets its share.
            return epochs * per_epoch + math.ceil(per_epoch * rest / self.steps_per_epoch)
        return math.ceil(alternating / self.steps_per_epoch) * per_epoch

    @property
    def _architecture_batch_size(self) -> int:
        """Two ops a layer take twice the memory, so a sampled path's step takes half a batch."""
        settings = self.settings
        parts = settings.accumulate * self.ranks.size
        half = parts * max(2, settings.batch_size // parts // 2)
        return half if settings.paths == "sampled" else settings.batch_size

    def steps(self, start: int) -> Iterator[Tensor]:
        size, seed, before = (
            self.settings.batch_size,
            self.settings.seed,
            self._architecture_steps_before,
        )
        validation = self.validation.shuffled(
            self._architecture_batch_size, seed + 1, before(start)
        )
        for step, batch in enumerate(self.loader.shuffled(size, seed, start), start):
            # Seeded by the step alone, so that ranks agree and a resumed run draws the same.
            rng = np.random.default_rng([seed, 4, step])
            for _ in range(before(step), before(step + 1)):
                self.architecture_step(next(validation), rng)
            with self.supernet.either_end(rng):
                loss = self.weight_step(batch, self.settings.lr_at(step, self.total_steps), rng)
            yield loss

    def _draw(self, rng: np.random.Generator, count: int) -> list[Choice]:
        distribution = self.arch_params.distribution()
        if self.target is None:
            return [distribution.sample(rng) for _ in range(count)]
        low, high = self.target
        return distribution.sample_near(self.costs, low * (high / low) ** rng.random(), rng, count)

    def _to_device(self, values: Tensor) -> Tensor:
        return values.detach().float().to(self.ranks.device, non_blocking=True)

    def weight_step(self, batch: Batch, lr: float, rng: np.random.Generator) -> Tensor:
        """One op a layer, drawn from w: along one sampled path, or in every layer."""
        if self.settings.paths == "sampled":
            [choice] = self._draw(rng, 1)
            return self.optimizer.step(partial(self.supernet.run_choice, choice=choice), batch, lr)
        ops = dict(enumerate(self.arch_params.draw_pairs(rng)[:, :1].tolist()))
        p = self._to_device(torch.from_numpy(self.arch_params.distribution().p))
        return self.optimizer.step(
            partial(self.supernet, edges=range(len(p)), ops=ops, p=p), batch, lr
        )

    def architecture_step(self, batch: Batch, rng: np.random.Generator) -> None:
        """Two ops a layer, mixed by a softmax over the pair, on validation images."""
        encoding, settings = self.encoding, self.settings
        alpha, beta = self.arch_params.leaves()
        log_w, log_p = log_probabilities(encoding, alpha, beta)
        pairs = self.arch_params.draw_pairs(rng)
        mix = alpha.gather(1, torch.from_numpy(pairs)).softmax(1)[:, 0]
        dense = settings.paths == "all"
        routes = [tuple(range(len(beta)))] if dense else [c.edges for c in self._draw(rng, 2)]
        routes = list(dict.fromkeys(routes))
        ops = {layer: tuple(dict.fromkeys(pair)) for layer, pair in enumerate(pairs.tolist())}
        found = self.mixing_gradients(batch, routes, ops, mix, log_p.exp() if dense else None)
        # The one read from the device: the update happens on the host, where sampling does.
        mix_grad, p_grad, losses = found.cpu().double().split([len(mix), len(beta), len(routes)])
        if not torch.isfinite(losses).all():
            raise DensenasError(NOT_FINITE)
        if not torch.isfinite(mix_grad.sum() + p_grad.sum()):
            return  # Float16 overflowed; a weight step is skipped likewise.
        # A stand-in with the loss's gradient. Of two paths, the better one gains probability.
        surrogate = mix @ mix_grad + log_p.exp() @ p_grad
        for route, loss in zip(routes, losses, strict=True):
            surrogate = surrogate + (loss - losses.mean()) * log_p[list(route)].sum()
        grads = [
            g.numpy() for g in torch.autograd.grad(surrogate, [alpha, beta], retain_graph=True)
        ]

        taken = sorted({edge for route in routes for edge in route})
        sampled = np.zeros_like(encoding.allowed)
        for layer in np.flatnonzero(encoding.incidence[taken].any(0)):
            sampled[layer, pairs[layer]] = True
        if settings.cost_weight:
            cost_of = chained_cost if settings.cost_model == "chained" else local_cost
            cost = cost_of(encoding, self.costs, log_w.exp(), log_p.exp())
            penalty = cost_loss(cost, settings.cost_weight, settings.cost_base)
            cost_grads = [g.numpy() for g in torch.autograd.grad(penalty, [alpha, beta])]
            self.pulls += sampled * np.stack([grads[0], cost_grads[0]])
            grads = [data + cost for data, cost in zip(grads, cost_grads, strict=True)]
        before = self.arch_params.distribution().w
        self.arch_params.update(
            grads[0], grads[1], sampled, np.isin(encoding.sources, encoding.sources[taken])
        )
        if self.target:
            between = self.arch_params.distribution().w
            self._steer()
            self.pulls += np.stack([between - before, self.arch_params.distribution().w - between])

    def mixing_gradients(
        self, batch: Batch, routes: Sequence[Sequence[int]], ops: Ops, mix: Tensor, p: Tensor | None
    ) -> Tensor:
        """On the device: the mean loss's gradients in `mix` and `p`, then each route's loss."""
        mix = self._to_device(mix).requires_grad_()
        p = None if p is None else self._to_device(p).requires_grad_()
        losses = mix.new_zeros(len(routes))
        scale = self.optimizer.scaler.scale(mix.new_ones(()))
        with self.optimizer.frozen():
            for index, route in enumerate(routes):
                forward = partial(self.supernet, edges=route, ops=ops, mix=mix, p=p)
                for loss in self.optimizer.losses(forward, batch):
                    losses[index] += loss.detach()
                    if loss.requires_grad:
                        (loss * scale).backward()
        mix_grad = torch.zeros_like(mix) if mix.grad is None else mix.grad
        p_grad = mix.new_zeros(len(self.encoding.edges)) if p is None or p.grad is None else p.grad
        found = torch.cat([torch.cat([mix_grad, p_grad]) / (scale * len(routes)), losses])
        self.ranks.average([found])
        return found

    def _steer(self) -> None:
        if self.target:
            self.arch_params.steer(self.costs, math.sqrt(self.target[0] * self.target[1]))

    @property
    def decided(self) -> tuple[float, float]:
        """The share of entropy that α and β have lost. What the target took is left out."""
        now, start = np.array(decidedness(self.arch_params.distribution())), self._decided_at_start
        of_ops, of_edges = np.where(start < 1, (now - start) / (1 - start + 1e-12), 0).clip(0)
        return float(of_ops), float(of_edges)

    @property
    def cost_share(self) -> float:
        """The cost's part in all that moved α."""
        by_data, by_cost = np.abs(self.pulls).sum((1, 2))
        return float(by_cost / (by_data + by_cost + 1e-30))

    @torch.no_grad()
    def observe(self) -> dict[str, float]:
        distribution = self.arch_params.distribution()
        derived = likeliest(distribution, self.costs, self.target[1] if self.target else None)
        images, labels = self._probe
        hits = self._task.share_right(self.supernet.run_choice(images, derived), labels)
        self.ranks.average([hits])
        of_ops, of_edges = self.decided
        return {
            "top1": 100 * float(hits),
            "expected_cost": distribution.mean(self.costs),
            "derived_cost": self.costs.of(derived),
            "alpha_decided": of_ops,
            "beta_decided": of_edges,
        }

    @cached_property
    def _probe(self) -> Batch:
        size = evaluation_batch_size(self.encoding.space.input_size) * self.ranks.size
        return next(self.validation.shuffled(size, self.settings.seed + 2))

    def state_dict(self) -> dict[str, Any]:
        return {
            "supernet": self.supernet.state_dict(),
            "logits": torch.from_numpy(self.arch_params.state),
            "pulls": torch.from_numpy(self.pulls),
            **self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.supernet.load_state_dict(state["supernet"])
        self.arch_params.state[:], self.pulls[:] = state["logits"].numpy(), state["pulls"].numpy()
        self.optimizer.load_state_dict(state)
