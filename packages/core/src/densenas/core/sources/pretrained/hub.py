"""A pretrained network's files: from a folder, or from the Hugging Face hub and its cache."""

import os
import re
from contextlib import suppress
from pathlib import Path

from densenas.core.errors import DensenasError, UnavailableError, log
from densenas.core.sources.model_header import Parent
from densenas.core.storage.files import cache_folder, file_sha256, read_text, short_hash
from densenas.core.storage.writing import StrPath, write_atomic

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
EXAMPLE = "timm/mobilenetv3_small_100.lamb_in1k"


class HubError(UnavailableError):
    """The hub does not give a file that its client's cache lacks."""


def download(name: str, file: str, revision: str | None) -> Path:
    """The cache comes first, so that one name keeps meaning one set of weights."""
    asked_for_telemetry = os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") != "1"
    if not asked_for_telemetry:  # Older clients do not pass the setting on to Xet.
        os.environ.setdefault("HF_XET_TELEMETRY_ENABLED", "0")
    import huggingface_hub as hub  # Slow.
    from huggingface_hub import constants

    # The program may have imported it before that variable was set.
    constants.HF_HUB_DISABLE_TELEMETRY |= not asked_for_telemetry
    try:
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
        if is_cached := isinstance(cached, str):
            if _is_unchanged(Path(str(cached))):
                return Path(str(cached))
            log.warning("%s has changed since it was downloaded. It is fetched again.", cached)
        path = Path(hub.hf_hub_download(name, file, revision=revision, force_download=is_cached))
    except Exception as error:  # The client, its HTTP library and its proxies share no base class.
        raise HubError(
            f"Cannot get {name}'s {file} from the Hugging Face hub. Check the name and the "
            f"network, or give a folder with its {CONFIG} and {WEIGHTS} in place of the name, as "
            f"in --space FOLDER. The hub's client says: {_reason(error)}"
        ) from None
    _keep_digest(path)
    return path


def _reason(error: Exception) -> str:
    """The client's own error may only say that the cache lacks the file, and its cause why."""
    return " ".join(f"{error} {error.__cause__ or ''}".split())


def _digest_file(path: Path) -> Path:
    return cache_folder() / "hub" / f"{short_hash(str(path))}.sha256"


def _keep_digest(path: Path) -> None:
    # Weights that were put into a read-only image must still load.
    with suppress(DensenasError):
        write_atomic(_digest_file(path), file_sha256(path).encode())


def _is_unchanged(path: Path) -> bool:
    """Since we first saw it. Another program may have downloaded it."""
    if (kept := _digest_file(path)).exists():
        return read_text(kept) == file_sha256(path)
    _keep_digest(path)
    return True


_FILE_SUFFIXES = (".json", ".safetensors", ".onnx", ".engine", ".tflite", ".toml", ".pt", ".pth")


def is_pretrained(source: StrPath) -> bool:
    """A path that exists wins over a name, and one that was mistyped is not sent to the hub."""
    path = Path(source)
    if path.exists():
        return (path / CONFIG).is_file() and not (path / "arch.json").exists()
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    is_mistyped_path = path.parts[0] != "timm" and path.parent.exists()
    return path.suffix not in _FILE_SUFFIXES and not is_mistyped_path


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
