import numpy as np
import pytest
import torch
from helpers import ALL_OPS, brightness_data, tiny_space

from densenas.core import load_space
from densenas.core.ops.layers import Layer
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.run_folder import RunFolder
from densenas.data.batches.loader import preprocessing_for
from densenas.search import SearchSettings, load_data
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem, searched_data
from densenas.search.shared_weights import SharedWeights
from densenas.search.supernet.blocks import Supernet
from densenas.search.supernet.method import trainer_for
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run


def make_search(space, data, settings, steps=30):
    run = Run(RunFolder("run"), searched_data(data, settings, None), Distributed.join("cpu"))
    preprocessing = preprocessing_for(run.data.train, space.input_shape)
    cost_model = CostModel(Encoding(space), None)
    problem = Problem(run, settings, cost_model, settings.target, preprocessing, None, False)
    return trainer_for(problem, steps)


@pytest.mark.parametrize(
    "changes", [{}, {"paths": "all"}, {"share_weights": False, "affine_norm": False}]
)
@pytest.mark.parametrize("seed", range(4))
def test_a_path_computes_what_its_inherited_network_does(changes, seed):
    encoding = Encoding(tiny_space(ops=(*ALL_OPS, "mbconv_k7_t4_se", "fused_k5_t1")))
    torch.manual_seed(seed)
    supernet, images = Supernet(encoding, SearchSettings(**changes)), torch.randn(6, 1, 12, 12)
    for parameter in supernet.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    choice = Distribution(encoding).sample(np.random.default_rng(seed))
    expected = supernet.inherit(choice).train()(images)
    torch.testing.assert_close(supernet.run_choice(images, choice), expected, atol=1e-4, rtol=1e-4)
    if not changes:
        return
    # With all of its probability on that path, the dense supernet is the same network.
    p = torch.zeros(len(encoding.edges))
    p[list(choice.edges)] = 1
    ops = dict.fromkeys(range(len(encoding.candidates)), (0,)) | {i: (op,) for i, op in choice.ops}
    torch.testing.assert_close(
        supernet(images, range(len(p)), ops, p=p), expected, atol=1e-4, rtol=1e-4
    )


def test_either_end_of_shared_channels_is_a_whole_candidate():
    narrow = Layer("mbconv_k3_t2_se", 8, 16)
    weights, x = (
        SharedWeights([narrow, Layer("mbconv_k5_t4_se", 10, 24)], True, True, 1e-5),
        torch.randn(4, 8, 6, 6),
    )
    for parameter in weights.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    first, weights.from_end = weights(x, narrow), True
    last = weights(x, narrow)
    assert not torch.allclose(first, last)
    for parameter in weights.parameters():
        for axis in [axis for axis, size in enumerate(parameter.shape) if size == 40]:
            parameter.data = parameter.data.roll(16, axis)
    weights.from_end = False
    torch.testing.assert_close(weights(x, narrow), last)


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_a_real_step_leaves_unsampled_probabilities_alone(preset):
    settings = SearchSettings.preset(preset, batch_size=16, arch_lr=0.1, cost_weight=0.15)
    task = make_search(tiny_space(ops=ALL_OPS[:5]), brightness_data(), settings)
    batches = task.validation.shuffled(16, 0)
    # Later steps are the ones in which Adam's momentum would move what was not sampled.
    for step in range(5):
        before, pairs = (
            task.arch_params.distribution(),
            task.arch_params.draw_pairs(np.random.default_rng(step)),
        )
        task.architecture_step(next(batches), np.random.default_rng(step))
        after, sampled = task.arch_params.distribution(), np.zeros_like(task.encoding.allowed)
        np.put_along_axis(sampled, pairs, True, 1)
        np.testing.assert_allclose(after.w[~sampled], before.w[~sampled], atol=1e-12)
        assert np.abs(after.w - before.w)[sampled].max() > 1e-3
        assert np.abs(after.p - before.p).max() > 1e-3
    assert all(parameter.grad is None for parameter in task.supernet.parameters())


def test_the_first_third_trains_weights_only():
    settings = SearchSettings.preset("paper", batch_size=16)
    task = make_search(tiny_space(), brightness_data(), settings, steps=36)
    moved = [
        bool(task.arch_params.state[0].any()) for _ in zip(range(36), task.steps(0), strict=False)
    ]
    assert moved == [False] * 12 + [True] * 24


def test_mobile_takes_real_steps_at_224_px():
    task = make_search(
        load_space("mobile"), load_data("sample"), SearchSettings(batch_size=2, target=300), 3
    )
    beta = task.arch_params.beta.copy()
    losses = [float(loss) for _, loss in zip(range(3), task.steps(0), strict=False)]
    assert np.isfinite(losses).all()
    assert not np.allclose(task.arch_params.beta, beta)
