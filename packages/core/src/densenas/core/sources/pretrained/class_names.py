"""The names of a model's outputs, in the forms that people save them in."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_KEYS = re.compile(
    r"(class|label)_?(names?|map|labels|indices|index)|names|class(es)?|labels|categories|vocab"
    r"|(class|label)(_to_|2)(id|idx|index)|(id|idx|index)(_to_|2)(class|label|name)",
    re.IGNORECASE,
)
_NUMBERED = (
    r"(?P<number>\d+)[\s:,;=.)-]+(?P<name>.+)",
    r"(?P<name>.+?)[\s:,;=]+(?P<number>\d+)",
)


def _by_number(pairs: list[tuple[Any, Any]]) -> tuple[str, ...]:
    """Nothing, unless the numbers count from 0 or 1, and the names all differ."""
    # Keras lists ImageNet's classes as [synset, name], and the synsets name the folders.
    named = {
        int(number): str(name[0] if isinstance(name, list) and name else name)
        for number, name in pairs
        if str(number).isdecimal()
    }
    counts = sorted(named) in ([*range(len(pairs))], [*range(1, len(pairs) + 1)])
    is_whole = counts and len({*named.values()}) == len(pairs)
    return tuple(named[number] for number in sorted(named)) if is_whole else ()


def _in_text(text: str) -> tuple[str, ...]:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return names_in(found) if isinstance(found := parse(text), list | dict | tuple) else ()
    # A data set's YAML file has them in a list or a block, among other things.
    if block := re.search(r"^names: *(?:\[([^\]]*)\]|((?:\n[ -].*)+))", text, re.MULTILINE):
        text = block[1] or re.sub(r"\n *- ", "\n", block[2] or "")
        text = text.replace(",", "\n") if block[1] else text
    lines = text.splitlines() if "\n" in text else text.split(",")
    lines = [line.strip().strip("\"'") for line in lines if line.strip()]
    for pattern in _NUMBERED:
        rows = [re.fullmatch(pattern, line) for line in lines]
        pairs = [(row["number"], row["name"].strip("\"'")) for row in rows if row]
        # The first line may be a sheet's heading.
        if len(pairs) > 1 and all(rows[1:]) and (names := _by_number(pairs)):
            return names
    return tuple(lines)


def names_in(stored: object) -> tuple[str, ...]:
    """From a list, a map from or to the outputs' numbers, or the text of a label file."""
    if isinstance(stored, str):
        return _in_text(stored.strip().replace("\r\n", "\n"))
    if isinstance(stored, Mapping):
        pairs = [*stored.items()]
        to_numbers = all(isinstance(value, int) for value in stored.values())
        numbered = _by_number([(v, k) for k, v in pairs] if to_numbers else pairs)
        return numbered or next(iter(listed_names(stored)), ())
    return tuple(map(str, stored)) if isinstance(stored, list | tuple) else ()


def listed_names(facts: Mapping[Any, Any], fewest: int = 2) -> list[tuple[str, ...]]:
    """Every list of names that stands under one of the usual keys."""
    found = (names_in(v) for k, v in facts.items() if _KEYS.fullmatch(str(k).rpartition(".")[2]))
    return [names for names in found if len({*names}) == len(names) >= fewest]
