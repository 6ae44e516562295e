"""The methods of search. Each has a folder, and nothing outside those asks which it has."""

from typing import Any

from densenas.core.spaces.dense import Space
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.parent import ParentSpace
from densenas.search.method import Method
from densenas.search.prune.method import Pruning
from densenas.search.supernet.method import DenseNAS

_METHODS: dict[str, type[Method[Any]]] = {Space.KIND: DenseNAS, ParentSpace.KIND: Pruning}


def method_for(space: AnySpace) -> Method[Any]:
    return _METHODS[space.KIND](space)
