"""Strict records, and what differs between two of them."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from densenas.core.errors import DensenasError


class Record(BaseModel):
    """Immutable data that rejects unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: object, source: str) -> Self:
        """Validate `values`; an error names `source` and the keys at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise DensenasError(f"{source}: {_explain(error)}") from None

    def replace(self, **changes: object) -> Self:
        """A validated copy with some fields changed."""
        return self.parse({**dict(self), **changes}, type(self).__name__)


def added(default: Any, **limits: Any) -> Any:
    """A field that is newer than its format. It is only stored when it is not the default.

    So whatever does not use it is written, and hashed, exactly as it was before.
    """
    return Field(default=default, exclude_if=lambda value: value == default, **limits)


def _explain(error: ValidationError) -> str:
    found = sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    problems = []
    for item in found:
        # A list whose only item is invalid is also reported as too short.
        if item["type"] == "too_short" and len(found) > 1:
            continue
        where = ".".join(str(part) for part in item["loc"])
        if item["type"] == "extra_forbidden":
            problems.append(f"unknown key '{where}' (correct its spelling or remove it)")
        elif item["type"] == "missing":
            problems.append(f"'{where}' is missing (add it)")
        else:
            text = item["msg"].removeprefix("Value error, ")
            problems.append(f"{where}: {text}" if where else text)
    return "; ".join(problems[:4] or [str(error)])


def differences(old: Mapping[str, Any], new: Mapping[str, Any], now: str = "now") -> list[str]:
    """One phrase for each value that differs, with nested keys joined by dots."""
    found = []
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [f"{key}.{text}" for text in differences(before, after, now)]
        elif before != after:
            short = len(f"{before}{after}") < 160
            found.append(f"{key} was {before}, {now} {after}" if short else f"{key} changed")
    return found


def what_changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The differences as part of a sentence; empty if there are none."""
    return "; ".join(differences(old, new, "and is now"))
