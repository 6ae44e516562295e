"""A pretrained network's files: from a folder, or from the Hugging Face hub and its cache."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.request import getproxies

from densenas.core.errors import DensenasError, UnavailableError, log
from densenas.core.sources.model_header import Parent
from densenas.core.storage.files import read_text
from densenas.core.storage.writing import StrPath

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
EXAMPLE = "timm/mobilenetv3_small_100.lamb_in1k"
_USE_A_FOLDER = f"give a folder with its {CONFIG} and {WEIGHTS}"


def download(name: str, file: str, revision: str | None) -> Path:
    """The cache comes first, so that one name keeps meaning one set of weights."""
    asked_for_telemetry = os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") != "1"
    import huggingface_hub as hub  # Slow.
    from huggingface_hub import constants

    # The program may have imported it before that variable was set.
    constants.HF_HUB_DISABLE_TELEMETRY |= not asked_for_telemetry
    damaged = ""
    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
            if _is_intact(Path(cached)):
                return Path(cached)
            damaged = f"{cached} does not match the hub's checksum. "
            log.warning("%sIt is fetched again.", damaged)
        path = Path(
            hub.hf_hub_download(name, file, revision=revision, force_download=bool(damaged))
        )
    except Exception as error:  # The client, its HTTP library and its proxies share no base class.
        raise UnavailableError(damaged + _explained(error, name, file)) from None
    if not _is_intact(path):
        raise UnavailableError(f"{name}'s {file} arrived damaged. Try again, or {_USE_A_FOLDER}.")
    return path


def _is_intact(path: Path) -> bool:
    """The cache names a large file by its SHA-256, and a small one as git does."""
    stored, content = path.resolve().name, path.read_bytes()
    if re.fullmatch("[0-9a-f]{64}", stored):
        return hashlib.sha256(content).hexdigest() == stored
    if re.fullmatch("[0-9a-f]{40}", stored):
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == stored
    return True  # A cache without links keeps no checksums.


def _explained(error: BaseException, name: str, file: str) -> str:
    causes = [error]
    while (earlier := causes[-1].__cause__) and earlier not in causes:
        causes.append(earlier)
    kinds = " ".join(type(cause).__name__ for cause in causes)
    responses = (getattr(cause, "response", None) for cause in causes)
    status = next((r.status_code for r in responses if r is not None), None)
    said = f"{type(causes[-1]).__name__}: {str(causes[-1]).partition(chr(10))[0]}"
    example = f"Give a name such as {EXAMPLE}, or {_USE_A_FOLDER}."
    if "EntryNotFoundError" in kinds and status == 404 and "Local" not in kinds:
        return f"The hub has no {file} for {name}. {example}"
    if status in (401, 403, 404) or "HFValidationError" in kinds:
        return (
            f"There is no folder {name}, and the hub has no model of that name or refuses to give "
            f"it. Check the spelling. {example}"
        )
    if "proxy" in f"{kinds} {said}".lower() or status == 407:
        cause = f"the proxy does not work ({said}). Check HTTPS_PROXY and ALL_PROXY"
    elif status:
        cause = f"the Hugging Face hub answers with the error {status}. Try again later"
    elif "LocalEntryNotFoundError" in kinds or "Offline" in kinds or "ConnectError" in kinds:
        proxied = any(key != "no" for key in getproxies())
        cause = f"the Hugging Face hub cannot be reached ({said}). Check the network"
        cause += ", the proxy" * proxied + " and HF_HUB_OFFLINE"
    else:
        cause = f"its download broke off ({said}). Check the network and the free space"
    return f"{name} is not in the cache, and {cause}, or {_USE_A_FOLDER}."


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
