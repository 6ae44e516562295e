"""The pretrained method's side of the interface."""

from torch import nn

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import ModelHeader
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Choice, Encoding
from densenas.core.spaces.parent import ParentSpace
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath
from densenas.core.time_limits import PRETRAINED_SEARCH_SHARE
from densenas.latency.measuring.measurement import measure_under
from densenas.latency.tables.table import Table
from densenas.latency.timer import Timer
from densenas.search.comparison.records import Contender
from densenas.search.derivation.pricing import Pricing
from densenas.search.engine.schedule import wanted_steps
from densenas.search.methods.base import Method, Setup, Sizing
from densenas.search.methods.pretrained.baselines import choose_inside_parent
from densenas.search.methods.pretrained.deriving import PartDeriver, PartRanker
from densenas.search.methods.pretrained.preparing import Prepared, part_of, prepare
from densenas.search.methods.pretrained.sizing import choose_parent
from densenas.search.methods.pretrained.supernet import ParentSupernet
from densenas.search.methods.pretrained.teacher import ParentTuning, inherited_model, teachers_size
from densenas.search.methods.pretrained.trainer import ParentTrainer
from densenas.search.supernet.model import Supernet
from densenas.search.supernet.settings import SearchSettings
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.search.training.settings import TrainSettings

# For each step of the parent's fine-tuning.
_FEWEST_STEPS_PER_TEACHERS = 1.5


class PretrainedMethod(Method[ParentSpace]):
    PRESET = "pretrained"
    TIME_SHARE = PRETRAINED_SEARCH_SHARE
    FILLS_TIME = False  # The parent's fine-tuning does.
    RANKER, DERIVER = PartRanker, PartDeriver
    _prepared: Prepared | None = None

    def space_for_budget(self, sizing: Sizing) -> ParentSpace:
        return choose_parent(self.space, sizing)

    def space_source(self, run: RunFolder) -> StrPath:
        return self.space.name

    def begin(
        self, run: RunFolder, settings: SearchSettings, photos: bool, force: bool
    ) -> SearchSettings:
        if settings.cost_weight is not None and settings.usual_length is None:
            # Without a target, only the steps can weigh the cost against the data.
            settings = settings.replace(usual_length=settings.PRETRAINED_LENGTH)
        settings = settings.based_on(self.PRESET, photos)
        self._tuning, self._photos = ParentTuning(self.space, settings, run, force), photos
        self.start = self._tuning.parent
        return settings

    def trainer(self, setup: Setup, steps: int) -> SupernetTrainer:
        """The first one waits for the parent to be fine-tuned."""
        if self._prepared is None:
            split, ranks = setup.split, setup.feeds[0].ranks
            size = teachers_size(setup.pricing, setup.target, self._photos)
            tuned = self._tuning.fine_tune(split, size, ranks, setup.device, setup.end_s)
            log.info("Sorting the parent's channels, and trying each change to its layers.")
            self._prepared = ranks.decide(
                lambda: prepare(split.encoding, tuned, setup.feeds_alone()[0], split.settings.seed)
            )
        return ParentTrainer(self._prepared, *setup.trainer_arguments(steps))

    def supernet(self, encoding: Encoding, settings: SearchSettings) -> Supernet:
        return ParentSupernet(encoding)

    def fewest_steps(self, setup: Setup, training: TrainSettings) -> float:
        return _FEWEST_STEPS_PER_TEACHERS * wanted_steps(training, setup.feeds[0])

    def unsearched_network(self, setup: Setup, choice: Choice) -> nn.Sequential:
        return part_of(setup.split.encoding, self._tuning.parent, choice, setup.feeds_alone()[0])

    def time_teacher(self, run: RunFolder, table: Table, max_seconds: float) -> None:
        home = RunFolder(run.teacher)
        whole = load_header(home.model, ModelHeader).architecture.whole
        timed = measure_under(table, None, lambda b: b.load_budgeted(whole), None, max_seconds)
        timed.save(home.measurement)

    def inherited_model(
        self, run: RunFolder, architecture: Architecture, network: nn.Sequential
    ) -> Model:
        return inherited_model(run, architecture, network)

    def contenders(
        self,
        run: RunFolder,
        found: Architecture,
        pricing: Pricing,
        randoms: int,
        seed: int,
        timer: Timer | None,
    ) -> list[Contender]:
        return choose_inside_parent(run, found, pricing, randoms, seed, timer)
