"""Data, the search, and training."""

import densenas.core.openmp  # noqa: F401
from densenas.search.comparison.comparing import Comparison, compare
from densenas.search.data.check import DataCheck, check_data
from densenas.search.data.dataset import Data
from densenas.search.data.loading import fit_space, load_data
from densenas.search.data.readers.datasets import data_from_datasets
from densenas.search.data.reading import ReadingSettings
from densenas.search.derivation.deriving import derive, derive_front
from densenas.search.derivation.records import DerivedFile, Front, SearchResult
from densenas.search.engine.scoring import Evaluation
from densenas.search.searching import search
from densenas.search.supernet.settings import SearchSettings
from densenas.search.training.evaluation import evaluate
from densenas.search.training.inference import Classified, classify
from densenas.search.training.records import TrainResult
from densenas.search.training.run_images import RunImages
from densenas.search.training.settings import TrainSettings
from densenas.search.training.training import train

__all__ = [
    "Classified",
    "Comparison",
    "Data",
    "DataCheck",
    "DerivedFile",
    "Evaluation",
    "Front",
    "ReadingSettings",
    "RunImages",
    "SearchResult",
    "SearchSettings",
    "TrainResult",
    "TrainSettings",
    "check_data",
    "classify",
    "compare",
    "data_from_datasets",
    "derive",
    "derive_front",
    "evaluate",
    "fit_space",
    "load_data",
    "search",
    "train",
]
