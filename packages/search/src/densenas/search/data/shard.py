"""One process's place among those that share each batch."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Shard:
    """`local_size` is how many of the `size` ranks run on this machine.

    `workers` decode this rank's images; by default their number follows the cores.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    workers: int | None = None
    memory_format: torch.memory_format = torch.channels_last
