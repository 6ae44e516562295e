"""A pretrained network's files: from a folder, or from the Hugging Face hub and its cache."""

import re
from contextlib import suppress
from pathlib import Path

from densenas.core.errors import DensenasError, UnavailableError
from densenas.core.sources.model_header import Parent
from densenas.core.storage.reading import read_text
from densenas.core.storage.writing import StrPath

CONFIG, WEIGHTS, _CARD = "config.json", "model.safetensors", "README.md"
EXAMPLE = "timm/mobilenetv3_small_100.lamb_in1k"
_FILE_SUFFIXES = (".json", ".safetensors", ".onnx", ".engine", ".toml", ".pt", ".pth")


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
            return self._download(file)
        if not (self._folder / file).is_file():
            raise DensenasError(f"{self._folder} has no {file}. Save the model with safetensors.")
        return self._folder / file

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # Slow.

        fix = f"Give a name such as {EXAMPLE}, or a folder with its {CONFIG} and {WEIGHTS}."
        try:
            # The cache comes first, so that one name keeps meaning one set of weights.
            cached = try_to_load_from_cache(self.name, file, revision=self._revision)
            if isinstance(cached, str):
                return Path(cached)
            return Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            if not isinstance(cause, errors.HfHubHTTPError):
                raise UnavailableError(
                    f"{self.name} is not in the cache, and the Hugging Face hub cannot be reached "
                    f"({type(cause).__name__}). Check the network and HF_HUB_OFFLINE, or give a "
                    f"folder with its {CONFIG} and {WEIGHTS}."
                ) from None
        except errors.EntryNotFoundError:
            raise UnavailableError(f"The hub has no {file} for {self.name}. {fix}") from None
        except (errors.HfHubHTTPError, errors.HFValidationError):
            pass
        raise UnavailableError(
            f"There is no folder {self.name}, and the hub has no model of that name or refuses to "
            f"give it. Check the spelling. {fix}"
        )

    def parent(self, licence: str | None) -> Parent:
        """The licence stands in the model card, if the configuration has none."""
        with suppress(DensenasError):
            card = "" if licence else read_text(self.path(_CARD))
            if match := re.search(r"^license: *[\"']?([^\s\"']+)", card, re.MULTILINE):
                licence = match[1]
        return Parent(name=self.name, revision=self._revision, licence=licence)
