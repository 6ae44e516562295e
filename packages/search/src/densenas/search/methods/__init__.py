"""The methods of search. Each has a folder, and nothing outside those asks which it has."""

from typing import Any

from densenas.core.spaces.dense import Space
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.parent import ParentSpace
from densenas.search.methods.base import Method
from densenas.search.methods.dense.method import DenseMethod
from densenas.search.methods.pretrained.method import PretrainedMethod

_METHODS: dict[str, type[Method[Any]]] = {
    Space.KIND: DenseMethod,
    ParentSpace.KIND: PretrainedMethod,
}


def method_for(space: AnySpace) -> Method[Any]:
    return _METHODS[space.KIND](space)
