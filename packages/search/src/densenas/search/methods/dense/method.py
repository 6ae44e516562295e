"""The dense method's side of the interface."""

from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.dense import Space, load_preset
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.toml_file import write_space
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import StrPath
from densenas.core.time_limits import DENSE_SEARCH_SHARE
from densenas.latency.timer import Timer
from densenas.search.comparison.records import Contender
from densenas.search.derivation.pricing import Pricing
from densenas.search.engine.schedule import wanted_steps
from densenas.search.methods.base import Method, Setup, Sizing
from densenas.search.methods.dense.baselines import choose_contenders
from densenas.search.methods.dense.sizing import size_for_budget
from densenas.search.methods.dense.supernet import DenseSupernet, DenseTrainer
from densenas.search.supernet.model import Supernet
from densenas.search.supernet.settings import SearchSettings
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.search.training.settings import TrainSettings

_FEWEST_STEPS = 200


class DenseMethod(Method[Space]):
    PRESET = "default"
    TIME_SHARE = DENSE_SEARCH_SHARE

    def space_for_budget(self, sizing: Sizing) -> Space:
        space = self.space
        if sizing.input_size is not None:
            return space
        shape = space.input_size, space.channels, space.classes
        lighter = [load_preset(name).adapt(*shape) for name in sizing.others if name != space.name]
        own_size = {(i.height, i.width) for i in sizing.data.train.probe()} == {space.input_size}
        keep = own_size or not space.is_preset
        return size_for_budget(
            space, sizing.target_ms[1], sizing.backend, next(iter(lighter), None), keep
        )

    def space_source(self, run: RunFolder) -> StrPath:
        """A space that is no preset is written into the run, since its own file may be gone."""
        if self.space.is_preset:
            return self.space.name
        write_space(self.space, run.space, force=True)
        return run.space

    def trainer(self, setup: Setup, steps: int) -> SupernetTrainer:
        return DenseTrainer(*setup.trainer_arguments(steps))

    def supernet(self, encoding: Encoding, settings: SearchSettings) -> Supernet:
        return DenseSupernet(encoding, settings)

    def fewest_steps(self, setup: Setup, training: TrainSettings) -> float:
        return min(_FEWEST_STEPS, wanted_steps(setup.split.settings, setup.feeds[0]))

    def contenders(
        self,
        run: RunFolder,
        found: Architecture,
        pricing: Pricing,
        randoms: int,
        seed: int,
        timer: Timer | None,
    ) -> list[Contender]:
        return choose_contenders(found, pricing, randoms, seed, timer)
