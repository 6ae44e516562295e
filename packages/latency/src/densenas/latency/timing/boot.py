"""The first code that a device runs. It imports the agent from memory, so no file is written."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Dict, Optional


class Sent:
    """Finds the modules that were sent, ahead of any densenas that the device has."""

    def __init__(self, sources: Dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, *where: object) -> Optional[ModuleSpec]:
        is_package = any(other.startswith(name + ".") for other in self.sources)
        if not (is_package or name in self.sources):
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources.get(module.__name__, ""), module.__name__, "exec"), vars(module))


def boot(sources: Dict[str, str]) -> None:
    sys.meta_path.insert(0, Sent(sources))
    importlib.import_module("densenas.latency.timing.agent").main()
