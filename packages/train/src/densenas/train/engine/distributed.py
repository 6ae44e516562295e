"""The device to train on, and the other processes when torchrun started this one."""

import atexit
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from densenas.core.cards import list_cards
from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import FORMATS, half_dtypes, quickest_format, torch_problem
from densenas.data.batches.decoder import Shard
from densenas.data.batches.loader import Loader

T = TypeVar("T")
# Ranks wait while the leader measures a table. A dead rank is noticed at once, by its connection.
_PATIENCE = timedelta(hours=12)
_PROBE_BATCH = 32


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


def _check_a_card_for_each(local_size: int) -> None:
    """A rank without one would take the CPU, and wait for ever for the others to use gloo too."""
    usable = sum(torch_problem(index) is None for index in range(local_size))
    if 0 < usable < local_size:
        raise DensenasError(
            f"{local_size} ranks were started on this machine, and torch has a GPU for {usable} of "
            f"them. Give torchrun --nproc-per-node {usable}, or use --device cpu."
        )


@cache
def _connect(on_gpu: bool) -> None:
    # Objects travel over gloo, so that a rank which waits keeps off its GPU.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
    atexit.register(distributed.destroy_process_group)


@dataclass(frozen=True)
class Distributed(Shard):
    """A shard, and the messages between ranks."""

    @classmethod
    def join(cls, device_name: str | None, workers: int | None = None) -> "Distributed":
        if workers is not None and workers < 0:
            raise DensenasError("Give --workers 0 or more.")
        size, local_size = (int(os.environ.get(n, 1)) for n in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        if device_name in (None, "cuda") and local_size > 1:
            _check_a_card_for_each(local_size)
        device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
        ranks, on_gpu = cls(device, workers=workers), device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        if size > 1:
            _connect(on_gpu)
            ranks = replace(ranks, rank=distributed.get_rank(), size=size, local_size=local_size)
        if not on_gpu:
            return ranks
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if len(set(ranks.gather((platform.node(), visible, device.index)))) < size:
            raise DensenasError(f"Several ranks were given {device}. Use --device cuda.")
        dtype = next(iter(half_dtypes(device)), torch.float32)
        # One rank chooses, since DistributedDataParallel wants the same strides on all.
        memory_format = ranks.decide(lambda: quickest_format(device, dtype, _PROBE_BATCH, True))
        return replace(ranks, memory_format=FORMATS[memory_format])

    @property
    def leads(self) -> bool:
        """Only this rank writes files and takes decisions."""
        return self.rank == 0

    @property
    def is_one_cpu(self) -> bool:
        return self.device.type == "cpu" and self.size == 1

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
        if self.size == 1 or not (parts := list(tensors)):
            return
        flat = torch.cat([part.flatten() for part in parts]) / self.size
        distributed.all_reduce(flat)
        for part, values in zip(parts, flat.split([p.numel() for p in parts]), strict=True):
            part.copy_(values.view(part.shape))


RankLoader = Loader[Distributed]
