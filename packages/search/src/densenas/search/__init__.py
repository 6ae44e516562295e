"""Data, the search, and training."""

from densenas.search.classifying import Classified, classify
from densenas.search.comparing import Comparison, compare
from densenas.search.data.arrays import data_from_datasets
from densenas.search.data.check import DataCheck, check_data
from densenas.search.data.images import Data
from densenas.search.data.loading import fit_space, load_data
from densenas.search.deriving import derive, derive_front
from densenas.search.evaluation import Evaluation, evaluate
from densenas.search.records import DerivedFile, Front, SearchResult
from densenas.search.searching import search
from densenas.search.settings import SearchSettings, TrainSettings
from densenas.search.training import TrainResult, train

__all__ = [
    "Classified",
    "Comparison",
    "Data",
    "DataCheck",
    "DerivedFile",
    "Evaluation",
    "Front",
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
