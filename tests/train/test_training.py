import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import brightness_data, cli, refused, tiny_space, write_folders

from densenas.core import DensenasError, load_model
from densenas.core.networks.modules import build_network
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.search import TrainSettings, train
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.optimizer import WeightOptimizer
from densenas.train.tasks.classification.task import Classification

NETWORK = tiny_space().architecture([(2, ["mbconv_k5_t2"])])
TASK = Classification()


def objective(images, outputs, labels):
    return TASK.loss(outputs, labels)


def loader_of(images, **options):
    preprocessing = preprocessing_for(images, NETWORK.input_shape)
    return Loader(images, preprocessing, Distributed.join("cpu"), **options)


def test_the_pipeline_learns_real_images_and_eval_agrees(finished):
    trained = json.loads(Path("run/train.json").read_text())
    assert trained["top1"] > 55
    assert (
        cli("search", "eval", "run/model.safetensors", "--data", "sample")["top1"]
        == trained["top1"]
    )
    assert cli("search", "train", "--steps", 150) == trained
    assert "steps was 150, and is now 151" in refused("search", "train", "--steps", 151)


def test_scores_of_a_network_that_always_names_one_class():
    images = brightness_data(shares=[0.7, 0.2, 0.1]).train
    counts = np.bincount(images.labels)
    scores = TASK.evaluate(
        lambda x: torch.tensor([1.0, 0, 0]).expand(len(x), 3), loader_of(images), tuple("abc")
    )
    assert (
        scores.top1 == scores.largest_class_percent == pytest.approx(100 * counts[0] / counts.sum())
    )
    assert scores.balanced_top1 == pytest.approx(100 / 3)
    assert scores.recall == {"a": 100, "b": 0, "c": 0}
    assert scores.confusion == tuple((count, 0, 0) for count in counts)


def test_balance_draws_classes_equally():
    batches = loader_of(brightness_data(shares=[0.85, 0.1, 0.05]).train, balance=True).shuffled(
        50, 0
    )
    labels = torch.cat([next(batches)[1] for _ in range(40)])
    np.testing.assert_allclose(labels.bincount() / len(labels), 1 / 3, atol=0.04)


def test_accumulated_parts_make_the_same_step_as_one_batch():
    batch, weights = (torch.randn(8, 5), torch.arange(8) % 3), []
    for parts in (1, 4):
        torch.manual_seed(0)
        module = torch.nn.Linear(5, 3)
        recipe = TrainSettings(batch_size=8, accumulate=parts)
        WeightOptimizer(module, recipe, Distributed.join("cpu"), objective).step(module, batch, 0.1)
        weights.append(module.weight)
    torch.testing.assert_close(*weights)
    with pytest.raises(DensenasError, match="does not split"):
        WeightOptimizer(
            build_network(NETWORK), TrainSettings(accumulate=5), Distributed.join("cpu"), objective
        )


def test_the_papers_schedule_is_a_cosine_from_half():
    recipe = TrainSettings.preset("paper")
    assert (recipe.batch_size, recipe.total_steps(10)) == (1024, 2400)
    assert [recipe.lr_at(step, 100) for step in (0, 50)] == pytest.approx([0.5, 0.25])


def test_a_loss_that_is_not_finite_saves_no_model():
    with pytest.raises(DensenasError, match=r"no longer finite.*--lr"):
        train(NETWORK, brightness_data(), TrainSettings(steps=50, lr=1e30, clip_norm=None))
    assert not Path("run/model.safetensors").exists()


def test_a_time_limit_becomes_a_stored_number_of_steps():
    settings, data = TrainSettings(max_minutes=0.02), brightness_data()
    result = train(NETWORK, data, settings)
    steps = json.loads(Path("run/train-settings.json").read_text())["total_steps"]
    assert result.history[-1]["step"] == steps
    Path("run/train.json").unlink()
    assert train(NETWORK, data, settings).history[-1]["step"] == steps


def test_fine_tuning_keeps_the_body_and_takes_new_classes(finished):
    write_folders(Path("pets"))
    flags = ["--init", "run", "--data", "pets", "--steps", 2, "--lr", 1e-9]
    assert list(cli("search", "train", *flags)["recall"]) == ["cat", "dog"]
    old, new = load_model("run"), load_model("fine-tuned")
    torch.testing.assert_close(*(list(model.network[:-1].parameters()) for model in (old, new)))
    assert "replace" in refused("search", "train", *flags, "--out", "run", "--force")
    assert "not trained on" in refused("search", "eval", "run", "--data", "pets")


def test_tensorboard_gets_the_history():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(NETWORK, brightness_data(), TrainSettings(steps=4), tensorboard=True)
    logged = EventAccumulator("run/tensorboard/train").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(
        [row["loss"] for row in result.history]
    )
