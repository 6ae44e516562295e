"""The interface of a machine that times graphs, and the one that this process runs on."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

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
