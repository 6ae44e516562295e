import numpy as np
from helpers import all_choices, tiny_space
from scipy.stats import kendalltau

from densenas.core.spaces.encoding import Encoding
from densenas.search import SearchSettings
from densenas.search.supernet.blocks import Supernet
from densenas.search.supernet.ranking import PooledRanker, pooled


def test_pooling_finds_an_order_that_noise_and_hard_batches_hide_from_each_candidates_mean():
    rng = np.random.default_rng(0)
    features = rng.integers(2, size=(100, 12)).astype(float)
    truth = features @ rng.normal(0, 0.01, 12)
    scored = [rng.permutation(100)[:10].tolist() for _ in range(40)]
    losses = [truth[some] + rng.normal(1, 0.2) + rng.normal(0, 0.04, 10) for some in scored]
    within = np.concatenate([each - each.mean() for each in losses])
    means = np.bincount(np.ravel(scored), within) / np.bincount(np.ravel(scored)).clip(1)
    assert kendalltau(means, truth)[0] < 0.55
    assert kendalltau(pooled(features, scored, losses), truth)[0] > 0.7


def test_neither_the_loss_nor_the_activations_decide_alone():
    encoding = Encoding(tiny_space())
    by_count = {encoding.architecture(c).whole.activations: c for c in all_choices(encoding)}
    few, *_, many, most = (by_count[count] for count in sorted(by_count))
    ranker = PooledRanker(None, Supernet(encoding, SearchSettings()), None)
    assert ranker.scores([few, many, most], np.array([1.0, 1.1, 2.0])).argmax() == 1
