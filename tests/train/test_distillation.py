"""Layers that no longer learn, the teacher's features, and the batch that suits a device."""

import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import small_parent, write_folders

from densenas.core import load_model
from densenas.search import TrainSettings, train
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.inference import fixed_layers
from densenas.train.teachers.distillation import FeatureMap
from densenas.train.trainer import Trainer


@pytest.mark.parametrize("has_onnx_runtime", [True, False])
def test_fixed_layers_give_what_the_modules_give(has_onnx_runtime, monkeypatch):
    if not has_onnx_runtime:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model, ranks = load_model(small_parent(), (32, 48)), Distributed.join("cpu")
    images = torch.randn(3, 3, 32, 48, generator=torch.Generator().manual_seed(0))
    for count in (0, 4, len(model.architecture.body)):
        fixed = fixed_layers(model.architecture.first(count).layers, model.network, ranks)
        with torch.no_grad():
            wanted = model.network[:count].eval()(images)
        torch.testing.assert_close(fixed(images), wanted, rtol=1e-3, atol=1e-4)


def test_a_feature_map_starts_from_the_best_fit():
    generator = torch.Generator().manual_seed(0)
    ours, mixing, noise = (
        torch.randn(*shape, generator=generator) for shape in ((500, 6), (6, 9), (500, 9))
    )
    for theirs, unexplained in ((7 * ours @ mixing + 3, 0), (7 * noise, 1)):
        found = FeatureMap(ours, theirs)
        assert found.loss(found(ours), theirs).item() == pytest.approx(unexplained, abs=0.07)


def test_a_student_that_learns_features_continues_bit_for_bit(monkeypatch):
    write_folders(Path("pets"), each=20, size=(70, 80))
    name, how = small_parent(), TrainSettings(steps=6, batch_size=8, augment="photo")
    train(name, "pets", how.replace(steps=40), "teacher", input_size=32)
    real = Trainer.steps

    def stopped(trainer, start):
        yield from islice(real(trainer, start), 3)
        raise KeyboardInterrupt

    def student(out, settings=how):
        train(name, "pets", settings, out, teacher="teacher", input_size=32, checkpoint_seconds=0)
        return Path(out, "model.safetensors").read_bytes()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "steps", stopped)
        student("run")
    assert student("run") == student("alone") != student("plain", how.replace(feature_weight=0))


def test_frozen_layers_keep_their_weights_and_take_the_statistics_of_the_users_images():
    write_folders(Path("pets"), each=20, size=(70, 80))
    train(name := small_parent(), "pets", TrainSettings(steps=4, batch_size=8), input_size=32)
    before, after = (load_model(each).network.state_dict() for each in (name, "run"))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    stem = {key.rpartition(".")[2] for key in changed if key.startswith("0.")}
    assert stem - {"num_batches_tracked"} == {"running_mean", "running_var"}
    assert any(key.startswith("9.") and key.endswith("conv.weight") for key in changed)


def test_one_cpu_takes_the_same_images_in_twice_the_steps():
    def schedule(on_one_cpu, **given):
        recipe = TrainSettings(**given).resolved(preset="pretrained", on_one_cpu=on_one_cpu)
        return recipe.batch_size, recipe.total_steps(1600 // recipe.batch_size)

    assert schedule(False) == (32, 600) and schedule(True) == (16, 1200)
    assert schedule(True, batch_size=32) == schedule(True, steps=600) == (32, 600)
