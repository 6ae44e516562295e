"""The interface of a machine that times graphs, and the one that this process runs on."""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from densenas.core.cards import Card, holds_context, list_cards
from densenas.latency.timing.machine import Machine, is_installed, this_machine
from densenas.latency.timing.runtime import Runtime, RuntimeSettings


class Host(ABC):
    # Whether it has torch and our files at hand.
    IS_THIS_PROCESS: ClassVar[bool]
    # As messages name it.
    name: str
    # What `measuring_on` takes to reach it.
    address: tuple[str | None, str | None] = (None, None)

    @property
    @abstractmethod
    def machine(self) -> Machine: ...

    @property
    @abstractmethod
    def group_bytes(self) -> int:
        """The memory for graphs that are loaded together."""

    @property
    def visit_s(self) -> float:
        """How long it should go on timing before it reports."""
        return 0.0

    @property
    def is_this_machine(self) -> bool:
        return True

    def idle_processes(self, card: Card) -> int:
        """How many of our own processes hold a context on that card, beside the one that times."""
        if not self.is_this_machine:
            return 0
        # Under torchrun, each rank trains on the card of its own number, and waits for the first.
        rank, ranks = (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        own = list_cards() if ranks > 1 else []
        others = [c.pci_bus_id for c in own[:ranks] if c.index != rank]
        has_rank = card.pci_bus_id in others and holds_context(own[rank % len(own)])
        return has_rank + (not self.IS_THIS_PROCESS and holds_context(card))

    @abstractmethod
    def has(self, module: str) -> bool: ...

    @abstractmethod
    def open(self, runtime: str, modules: Sequence[str], settings: RuntimeSettings) -> Runtime:
        """`runtime` names a class, and `modules` are those that it cannot do without."""


class ThisHost(Host):
    IS_THIS_PROCESS = True
    name = "this machine"

    @property
    def machine(self) -> Machine:
        return this_machine()

    @property
    def group_bytes(self) -> int:
        return 600 * 2**20

    def has(self, module: str) -> bool:
        return is_installed(module)

    def open(self, runtime: str, modules: Sequence[str], settings: RuntimeSettings) -> Runtime:
        opened: Runtime = pkgutil.resolve_name(runtime)(settings)
        return opened
