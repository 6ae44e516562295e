"""The device to train on, and the other processes when torchrun started this one."""

import atexit
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from densenas.core.devices import torch_problem
from densenas.core.errors import DensenasError
from densenas.core.progress import log
from densenas.latency.gpu.cards import list_cards
from densenas.search.data.feed import Feed
from densenas.search.data.shard import Shard

T = TypeVar("T")
# Ranks wait while the leader measures a table. A dead rank is noticed at once, by its connection.
_PATIENCE = timedelta(hours=12)


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    """The device asked for; by default a GPU that torch can use, or else the CPU."""
    if name is None:
        problem = torch_problem(local_rank)
        if problem and (cards := list_cards()):
            log.warning("Using the CPU, although there is a %s. %s", cards[0].name, problem)
        return torch.device("cpu") if problem else torch.device("cuda", local_rank)
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", local_rank if device.index is None else device.index)
            if problem := torch_problem(device.index):
                raise DensenasError(f"Cannot use --device {name}. {problem}")
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise DensenasError(
            f"torch has no device '{name}' here. Use cpu, cuda or cuda:N."
        ) from None
    return device


@cache
def _connect(on_gpu: bool) -> None:
    # Objects travel over gloo, so that a rank which waits keeps off its GPU.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
    atexit.register(distributed.destroy_process_group)


@dataclass(frozen=True)
class Distributed(Shard):
    """A shard, and the messages between ranks."""

    @classmethod
    def join(cls, device_name: str | None) -> "Distributed":
        device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        size = int(os.environ.get("WORLD_SIZE", 1))
        if size == 1:
            return cls(device)
        _connect(device.type == "cuda")
        return cls(device, distributed.get_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    @property
    def leads(self) -> bool:
        """Only this rank writes files and takes decisions."""
        return self.rank == 0

    @property
    def alone(self) -> "Distributed":
        """For work that one rank does by itself."""
        return replace(self, rank=0, size=1)

    def decide(self, decision: Callable[[], T]) -> T:
        """What `decision` gives on the leading rank, on every rank."""
        box: list[Any] = [decision() if self.leads else None]
        if self.size > 1:
            distributed.broadcast_object_list(box, device=torch.device("cpu"))
        result: T = box[0]
        return result

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    @torch.no_grad()
    def average(self, tensors: Iterable[Tensor]) -> None:
        """In place, as one message. Ranks run the same ops, so they hold the same gradients."""
        if self.size == 1:
            return
        parts = list(tensors)
        flat = torch.cat([part.flatten() for part in parts]) / self.size
        distributed.all_reduce(flat)
        for part, values in zip(parts, flat.split([p.numel() for p in parts]), strict=True):
            part.copy_(values.view(part.shape))


RankFeed = Feed[Distributed]
