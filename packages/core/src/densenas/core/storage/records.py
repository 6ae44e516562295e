"""Strict records, those that are stored as JSON, and what differs between two of them."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from densenas.core.errors import DensenasError
from densenas.core.storage.files import read_json
from densenas.core.storage.migrations import migrated
from densenas.core.storage.writing import StrPath, write_atomic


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


class Document(Record):
    """A record stored as JSON with `format` and `version` fields."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_dict(self) -> dict[str, Any]:
        return {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}

    @classmethod
    def from_dict(cls, values: object, source: str) -> Self:
        fields = check_format(values, cls.FORMAT, cls.VERSION, source)
        return cls.parse(migrated(cls.FORMAT, fields), source)

    def to_bytes(self) -> bytes:
        return (json.dumps(self.to_dict(), indent=1) + "\n").encode()

    def save(self, path: StrPath) -> None:
        write_atomic(path, self.to_bytes())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls.from_dict(read_json(path), str(path))


def check_format(values: object, name: str, version: int, source: str) -> dict[str, Any]:
    """Check a stored object's format and version, and return its other fields."""
    if not isinstance(values, dict) or values.get("format") != name:
        found = values.get("format") if isinstance(values, dict) else None
        other = f" but a {found} file" if found else ""
        raise DensenasError(f"{source} is not a {name} file{other}. Check the path.")
    stored = values.get("version")
    if not isinstance(stored, int) or stored < 1:
        raise DensenasError(f"{source} has no valid 'version'. Restore it, or make it again.")
    if stored > version:
        raise DensenasError(
            f"{source} has format version {stored}, and this release reads up to {version}. "
            "Upgrade densenas."
        )
    return {key: value for key, value in values.items() if key not in ("format", "version")}
