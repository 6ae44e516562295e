"""A pretrained network's files: from a folder, or from the Hugging Face hub and its cache."""

import re
from contextlib import suppress
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import Parent
from densenas.core.sources.pretrained.hub import CARD, CONFIG, download
from densenas.core.storage.reading import read_text
from densenas.core.storage.writing import StrPath

_FILE_SUFFIXES = (".json", ".safetensors", ".onnx", ".engine", ".tflite", ".toml", ".pt", ".pth")


def is_pretrained(source: StrPath) -> bool:
    """A path that exists wins over a name, and one that was mistyped is not sent to the hub."""
    path = Path(source)
    if path.exists():
        return (path / CONFIG).is_file() and not (path / "arch.json").exists()
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return path.suffix not in _FILE_SUFFIXES and (
        path.parts[0] == "timm" or not path.parent.exists()
    )


class Files:
    """All from the revision that `config.json` came from."""

    def __init__(self, source: StrPath) -> None:
        self._folder = Path(source) if Path(source).exists() else None
        self.name = str(self._folder.resolve() if self._folder else source)
        self._revision: str | None = None
        self.config = self.path(CONFIG)
        self._revision = None if self._folder else self.config.parent.name

    def path(self, file: str) -> Path:
        if self._folder is None:
            return download(self.name, file, self._revision)
        if not (self._folder / file).is_file():
            raise DensenasError(f"{self._folder} has no {file}. Save the model with safetensors.")
        return self._folder / file

    def parent(self, licence: str | None) -> Parent:
        """The licence stands in the model card, if the configuration has none."""
        with suppress(DensenasError):
            card = "" if licence else read_text(self.path(CARD))
            if match := re.search(r"^license: *[\"']?([^\s\"']+)", card, re.MULTILINE):
                licence = match[1]
        return Parent(name=self.name, revision=self._revision, licence=licence)
