"""The files of a run, and finding what a name or path on the command line means."""

from dataclasses import dataclass
from pathlib import Path

from densenas.core.arch import Architecture
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath
from densenas.core.model import Model
from densenas.core.net_config import WEIGHT_SUFFIXES, net_config_for, read_net_config, read_weights
from densenas.core.published import PUBLISHED_NAMES, published


class RunFolder:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.table = self.path / "lut.json"
        self.own_table = self.path / "measured-lut.json"
        self.search_settings = self.path / "search-settings.json"
        self.search_checkpoint = self.path / "search-checkpoint.pt"
        self.supernet = self.path / "supernet.safetensors"
        self.search_result = self.path / "search.json"
        self.architecture = self.path / "arch.json"
        self.space = self.path / "searched-space.toml"
        self.derived = self.path / "derived"
        self.front = self.path / "front.json"
        self.comparison = self.path / "comparison.json"
        self.train_settings = self.path / "train-settings.json"
        self.train_checkpoint = self.path / "train-checkpoint.pt"
        self.train_result = self.path / "train.json"
        self.model = self.path / "model.safetensors"
        self.measurement = self.path / "measurement.json"
        self.report = self.path / "report.html"

    @property
    def search_products(self) -> list[Path]:
        """What a new search in this folder makes untrue."""
        found = [self.search_result, self.architecture, self.supernet, self.search_checkpoint]
        return [*found, self.measurement, self.front, self.comparison]


@dataclass(frozen=True)
class Source:
    """An architecture, with the model file and the run that it came from, if any."""

    architecture: Architecture
    model_path: Path | None = None
    run: RunFolder | None = None
    # The run that it is, or that holds its file.
    home: RunFolder | None = None

    def load_model(self) -> Model | None:
        if self.model_path is None:
            return None
        if self.model_path.suffix != ".safetensors":
            return read_weights(self.model_path, self.architecture)
        model = Model.load(self.model_path)
        if not model.architecture.same_body(self.architecture):
            raise DensenasError(
                f"{self.model_path} was trained for another architecture than the arch.json beside "
                "it. Train again with `search train --force`, or name the model file itself."
            )
        return model


def home_of(source: StrPath) -> RunFolder | None:
    """The run that `source` is, or that holds it as a file."""
    path = Path(source)
    if not path.is_file():
        return RunFolder(path) if path.is_dir() else None
    run = RunFolder(path.parent.parent if path.parent.name == "derived" else path.parent)
    return run if run.search_settings.exists() or run.train_settings.exists() else None


def find_source(source: StrPath | Architecture) -> Source:
    """Resolve a published name, an architecture file, a model file, a `net_config` or a run."""
    if isinstance(source, Architecture):
        return Source(source)
    path = Path(source)
    if config := net_config_for(path):
        weights = path if path.suffix in WEIGHT_SUFFIXES else config.with_name("weights.pt")
        return Source(
            read_net_config(config), weights if weights == path or weights.exists() else None
        )
    if path.is_dir():
        run = RunFolder(path)
        if run.architecture.exists():
            model_path = run.model if run.model.exists() else None
            return Source(Architecture.load(run.architecture), model_path, run, run)
    elif path.suffix == ".safetensors":
        return Source(Model.load(path).architecture, path, home=home_of(path))
    elif path.exists():
        return Source(Architecture.load(path), home=home_of(path))
    if architecture := published(str(source)):
        return Source(architecture)
    if path.is_dir():
        raise DensenasError(f"{path} holds no arch.json. Finish `search run` there first.")
    raise DensenasError(
        f"No run, file or published network '{source}'. Make a run with `search run`, or give an "
        f"arch.json, a model or one of: {', '.join(PUBLISHED_NAMES)}."
    )


def load_architecture(source: StrPath | Architecture) -> Architecture:
    """The architecture of a published name, an `arch.json`, a model file or a run."""
    return find_source(source).architecture


def load_model(source: StrPath | Architecture) -> Model:
    """A model file, or a run's model, on the CPU and in evaluation mode."""
    if model := find_source(source).load_model():
        return model
    raise DensenasError(f"{source} has no trained weights. Run `search train` on it first.")
