"""The files of a run, and finding what a name or path on the command line means."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from densenas.core.arch import Architecture, InputSize
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath
from densenas.core.model import Model, ModelHeader
from densenas.core.net_config import WEIGHT_SUFFIXES, net_config_for, read_net_config, read_weights
from densenas.core.pretrained.fetching import EXAMPLE, is_pretrained
from densenas.core.pretrained.reading import Pretrained
from densenas.core.published import PUBLISHED_NAMES, published
from densenas.core.tensor_files import load_header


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
        self.compare = self.path / "compare"
        self.comparison = self.path / "comparison.json"
        self.initial = self.path / "initial.safetensors"
        self.teacher = self.path / "teacher"
        self.train_settings = self.path / "train-settings.json"
        self.train_checkpoint = self.path / "train-checkpoint.pt"
        self.train_result = self.path / "train.json"
        self.mistakes = self.path / "mistakes.json"
        self.model = self.path / "model.safetensors"
        self.measurement = self.path / "measurement.json"
        self.budget = self.path / "budget.json"
        self.chosen_space = self.path / "chosen-space.json"
        self.notice = self.path / "notice.txt"
        self.report = self.path / "report.html"

    @property
    def holds_search(self) -> bool:
        """Whether a search has got far enough here to leave something worth keeping."""
        return self.search_settings.exists() and any(p.exists() for p in self.search_products)

    @property
    def holds_training(self) -> bool:
        """Likewise for a training."""
        return self.train_settings.exists() and any(p.exists() for p in self.train_products)

    @property
    def train_products(self) -> list[Path]:
        return [self.train_result, self.model, self.mistakes, self.train_checkpoint]

    @property
    def exports(self) -> list[Path]:
        """The files that were made from the model, with their records."""
        patterns = "model.onnx*", "model.engine*", "int8-*.safetensors"
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    @property
    def search_products(self) -> list[Path]:
        """What a new search in this folder makes untrue."""
        found = [self.search_result, self.architecture, self.supernet, self.search_checkpoint]
        line_ups = self.compare.glob("contenders-*.json")
        return [*found, self.measurement, self.front, self.comparison, self.initial, *line_ups]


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

    def load_model(self) -> Model | None:
        model = self._stored_model()
        return model and model.at_size(self.architecture.input_size)

    def _stored_model(self) -> Model | None:
        if self.pretrained:
            return self.pretrained.model()
        if self.model_path is None:
            return None
        if self.model_path.suffix != ".safetensors":
            return read_weights(self.model_path, self.architecture)
        model = Model.load(self.model_path)
        size = self.architecture.input_size if self.resized else model.architecture.input_size
        if not model.architecture.replace(input_size=size).same_body(self.architecture):
            raise DensenasError(
                f"{self.model_path} was trained for another architecture than the arch.json beside "
                "it. Train again with `search train --force`, or name the model file itself."
            )
        return model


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


def find_source(source: StrPath | Architecture) -> Source:
    """Resolve a published name, an architecture file, a model, a `net_config` or a run.

    Anything else with a slash in it is asked of the hub, as a pretrained network.
    """
    if isinstance(source, Architecture):
        return Source(source)
    if is_pretrained(source):
        return Source((found := Pretrained(source)).architecture, pretrained=found)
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
            return Source(_as_trained(run), model_path, run, run)
    elif path.suffix == ".safetensors":
        return Source(Model.load(path).architecture, path, home=home_of(path))
    elif path.suffix.lower() in (".onnx", ".engine") and path.exists():
        raise DensenasError(
            f"{path} is an exported file, which only `latency measure` takes. Give its run, or the "
            "model.safetensors that it was made from."
        )
    elif path.exists():
        return Source(Architecture.load(path), home=home_of(path))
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
    """Find the architecture of a network.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        input_size: One side, or (height, width), in place of the network's own.

    Returns:
        The architecture. A trained run's has the class count of its model.

    Raises:
        DensenasError: The source is unknown or damaged.
    """
    return find_source(source).at_size(input_size).architecture


def load_model(source: StrPath | Architecture, input_size: InputSize = None) -> Model:
    """Load a trained network.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        input_size: One side, or (height, width), in place of the network's own.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        DensenasError: There are no trained weights, or they are damaged.
    """
    if model := find_source(source).at_size(input_size).load_model():
        return model
    raise DensenasError(f"{source} has no trained weights. Run `search train` on it first.")
