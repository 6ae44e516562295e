"""Finding the network that a name or a path means."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader
from densenas.core.sources.net_config import WEIGHT_SUFFIXES, net_config_for, read_net_config
from densenas.core.sources.pretrained.base import Pretrained
from densenas.core.sources.pretrained.hub import EXAMPLE, is_pretrained
from densenas.core.sources.pretrained.kinds import open_pretrained
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.published import PUBLISHED_NAMES, published
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath


@dataclass(frozen=True)
class Source:
    """An architecture, with the model file and the run that it came from, if any."""

    architecture: Architecture
    model_path: Path | None = None
    run: RunFolder | None = None
    # The run that it is, or that holds its file.
    home: RunFolder | None = None
    pretrained: Pretrained | None = None
    resized: bool = False

    def at_size(self, input_size: InputSize) -> "Source":
        """At another size, it is no longer its run's network."""
        if (
            input_size is None
            or (sized := self.architecture.replace(input_size=input_size)) == self.architecture
        ):
            return self
        return replace(self, architecture=sized, run=None, resized=True)


def home_of(source: StrPath) -> RunFolder | None:
    """The run that `source` is, or that holds it as a file."""
    path = Path(source)
    if not path.is_file():
        return RunFolder(path) if path.is_dir() and not is_pretrained(path) else None
    run = RunFolder(path.parent.parent if path.parent.name == "derived" else path.parent)
    return run if run.search_settings.exists() or run.train_settings.exists() else None


def _as_trained(run: RunFolder) -> Architecture:
    """Training takes the class count from its data, so the model's may not be `arch.json`'s."""
    searched = Architecture.load(run.architecture)
    # A damaged model is named by whatever needs its weights, and must not block a new training.
    with suppress(DensenasError):
        if searched.same_body(trained := load_header(run.model, ModelHeader).architecture):
            return trained
    return searched


def _begins_as_json(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        return path.suffix == ".json" or text.read(4096).lstrip().startswith("{")


def _stored_at(path: Path) -> Source | None:
    if config := net_config_for(path):
        weights = path if path.suffix in WEIGHT_SUFFIXES else config.with_name("weights.pt")
        has_weights = weights == path or weights.exists()
        return Source(read_net_config(config), weights if has_weights else None)
    if path.is_dir():
        run = RunFolder(path)
        model_path = run.model if run.model.exists() else None
        return Source(_as_trained(run), model_path, run, run) if run.architecture.exists() else None
    if path.suffix == ".safetensors":
        return Source(load_header(path, ModelHeader).architecture, path, home=home_of(path))
    if path.exists() and not _begins_as_json(path):
        raise DensenasError(
            f"{path} is no architecture or model. An exported file can be timed, scored or "
            "learnt from, and no more: give its run, or the model.safetensors that it came from."
        )
    return Source(Architecture.load(path), home=home_of(path)) if path.exists() else None


def find_source(source: StrPath | Architecture) -> Source:
    """Resolve a published name, an architecture file, a model, a `net_config` or a run.

    Anything else with a slash in it is asked of the hub, as a pretrained network.
    """
    if isinstance(source, Architecture):
        return Source(source)
    if found := open_pretrained(source):
        return Source(found.architecture, pretrained=found)
    if stored := _stored_at(path := Path(source)):
        return stored
    if architecture := published(str(source)):
        return Source(architecture)
    if path.is_dir():
        raise DensenasError(f"{path} holds no arch.json. Finish `search run` there first.")
    raise DensenasError(
        f"No run, file or published network '{source}'. Make a run with `search run`, or give an "
        f"arch.json, a model, a pretrained network such as {EXAMPLE}, or one of: "
        f"{', '.join(PUBLISHED_NAMES)}."
    )


def load_architecture(source: StrPath | Architecture, input_size: InputSize = None) -> Architecture:
    """Find the architecture of a network. A trained run's has the class count of its model.

    `source` is a run, a model, an architecture or its file, or a published or pretrained network.
    `input_size` is one side, or (height, width), in place of the network's own. Raises
    `DensenasError` if the source is unknown or damaged.
    """
    return find_source(source).at_size(input_size).architecture
