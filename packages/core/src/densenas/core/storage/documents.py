"""Records that are stored as JSON, with a format and a version."""

import json
from typing import Any, ClassVar, Self

from densenas.core.errors import DensenasError
from densenas.core.storage.reading import read_json
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath, write_atomic


class Document(Record):
    """A record stored as JSON with `format` and `version` fields."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_dict(self) -> dict[str, Any]:
        return {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}

    @classmethod
    def from_dict(cls, values: object, source: str) -> Self:
        return cls.parse(check_format(values, cls.FORMAT, cls.VERSION, source), source)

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
