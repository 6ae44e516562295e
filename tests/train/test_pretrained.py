"""Pretrained networks, against logits that real timm gave. `tools/bench_timm.py` renews those."""

import json
import re
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import seeded
import torch
from helpers import (
    AUTHORS,
    TIMM,
    assert_the_reports_commands_repeat,
    checkpoint,
    cli,
    refused,
    write_folders,
)
from PIL import Image

from densenas.core import load_architecture, load_model
from densenas.core.errors import UnavailableError
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.networks.folding import folded_weights
from densenas.core.sources.pretrained import hub as fetching
from densenas.data.batches import decoder as image_cache
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.decoder import Shard
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.data.files.stores import FileStore
from densenas.search import TrainSettings, classify, load_data, train
from densenas.train.trainer import Trainer

SMALL = "timm/mobilenetv3_small_100.lamb_in1k"


def from_the_hub(name):
    try:
        return load_model(name)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", TIMM)
def test_the_module_and_the_onnx_graph_give_timms_logits(name):
    model = from_the_hub(f"timm/{name}") if "." in name else load_model(checkpoint(name))
    for size, expected in zip(seeded.SIZES, np.array(TIMM[name]["logits"]), strict=True):
        images, whole = seeded.images(size), model.at_size(size).architecture.whole
        graph = build_graph(whole, folded_weights(model.network), 4).SerializeToString()
        in_onnx = onnxruntime.InferenceSession(graph).run(None, {"images": images})[0]
        # Against the variation between images, so that a dead input cannot pass.
        tolerance = 1e-3 * expected.std(0).mean()
        for logits in (model.network(torch.from_numpy(images)).detach().numpy(), in_onnx):
            np.testing.assert_allclose(logits[:, :12], expected, atol=tolerance, rtol=0)


def test_counts_are_the_published_ones():
    mobilenet = load_architecture(checkpoint())
    published = load_architecture("mobilenet-v2")
    assert (mobilenet.macs, mobilenet.params) == (published.macs, 3_504_872)
    assert from_the_hub("timm/resnet18.a1_in1k").architecture.params == 11_689_512
    assert cli("arch", "show", "timm/resnet18.a1_in1k")["macs"] == pytest.approx(1.814e9, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, t: c.update(architecture="vit_base_patch16_224"), "is a vit_base.*supported"),
        (lambda c, t: c.update(architecture="tf_efficientnet_b0"), "without the prefix tf_"),
        (lambda c, t: c.pop("architecture"), "not in timm's format"),
        (lambda c, t: c.update(model_args={"act_layer": "gelu"}), "changes .* act_layer"),
        (lambda c, t: c.update(architecture="resnet18"), "lacks the tensor 'conv1.weight'"),
        (lambda c, t: t.pop("blocks.3.1.bn2.running_var"), "lacks the tensor 'blocks.3.1.bn2.run"),
        (lambda c, t: t.update({"blocks.3.9.x": np.ones(2)}), "does not fit .* 'blocks.3.9.x'"),
        (lambda c, t: t.update({"bn1.bias": np.ones(2)}), "does not fit .* 'bn1.bias'"),
    ],
)
def test_a_bad_folder_names_its_fault(change, message):
    assert re.search(message, refused("export", "onnx", checkpoint(change=change)))


def test_cut_or_absent_weights_are_named():
    weights = Path(checkpoint(), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "truncated or damaged" in refused("arch", "show", weights.parent)
    weights.unlink()
    assert "has no model.safetensors" in refused("arch", "show", weights.parent)


@pytest.mark.parametrize("path", ["run/arch.json", "here/missing", "a/b/c", "./a/b", "plain"])
def test_a_mistyped_path_is_not_sent_to_the_hub(path):
    Path("here").mkdir()
    assert not fetching.is_pretrained(path)


def test_fine_tuning_learns_photos_and_its_run_never_needs_the_hub_again(monkeypatch):
    parent = from_the_hub(SMALL).parent
    if not AUTHORS.exists():
        pytest.skip("the photo sets are absent")
    for name in ("roses", "sunflowers"):
        Path("photos", name).mkdir(parents=True)
        for path in sorted((AUTHORS / "flowers/train" / name).iterdir())[:100]:
            shutil.copy(path, Path("photos", name))
    command = ["search", "train", SMALL, "--data", "photos", "--input-size", 64, "--steps", 20]
    result = cli(*command)
    assert (result["parent"], result["input_size"]) == (SMALL, [64, 64])
    assert result["top1"] > 85
    assert (parent.licence, len(parent.revision)) == ("apache-2.0", 40)
    assert_the_reports_commands_repeat("photos")

    monkeypatch.delattr(fetching.Files, "path")
    assert cli(*command) == result
    model = load_model("run")
    assert (model.parent, model.preprocessing.interpolation) == (parent, "opencv-linear-area")
    assert model.preprocessing.mean == (0.449,) * 3  # The mean of ImageNet's.
    assert cli("search", "eval")["top1"] == result["top1"]
    assert cli("export", "onnx")["parity_error"] < 1e-4
    page = Path(cli("report")["path"]).read_text()
    assert f"{SMALL}, revision {parent.revision}. Its licence is apache-2.0" in page


def test_a_fine_tuning_of_grey_images_resumes_exactly(monkeypatch):
    for path in write_folders(Path("pets"), each=8, size=(80, 90)).rglob("*.png"):
        Image.open(path).convert("L").save(path)
    arguments = checkpoint(), "pets", TrainSettings(steps=6, batch_size=4)
    train(*arguments, "alone", input_size=40)
    real = Trainer.observe

    def stop_midway(task):
        if Path("run/train-checkpoint.pt").exists():
            raise KeyboardInterrupt
        return real(task)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "observe", stop_midway)
        train(*arguments, input_size=40, checkpoint_seconds=0)
    shutil.rmtree(arguments[0])
    train("run", *arguments[1:])
    assert (
        Path("run/model.safetensors").read_bytes() == Path("alone/model.safetensors").read_bytes()
    )
    stored = json.loads(Path("run/train-settings.json").read_text())["settings"]
    assert (stored["optimizer"], stored["batch_size"]) == ("adamw", 4)
    Image.open("pets/cat/00.png").convert("RGB").save("colour.png")
    grey, colour, dog = classify("run", ["pets/cat/00.png", "colour.png", "pets/dog/00.png"])
    assert grey.probabilities == pytest.approx(colour.probabilities, abs=1e-6)
    assert grey.probabilities != pytest.approx(dog.probabilities, abs=1e-5)


def test_a_folder_works_wherever_an_architecture_does():
    name, size = checkpoint(), ["--input-size", "33x48"]
    assert cli("arch", "show", name, *size)["architecture"]["input_size"] == [33, 48]
    assert cli("latency", "measure", name, *size, "--target-ms", 1e-3)["budget"] == "not met"
    exported = cli("export", "onnx", name, *size)
    assert (exported["trained"], exported["path"]) == (True, f"{name}.onnx")
    assert onnxruntime.InferenceSession(exported["path"]).get_inputs()[0].shape == [1, 3, 33, 48]
    cli("arch", "convert", name, "own.safetensors")
    assert load_model("own.safetensors").parent.name == str(Path(name).resolve())


@pytest.mark.parametrize("augment", ["light", "photo", "paper"])
def test_photos_are_decoded_once_and_batches_do_not_depend_on_the_cache(monkeypatch, augment):
    images = load_data(write_folders(Path("pets"), size=(150, 170))).train
    preprocessing = preprocessing_for(images, load_architecture("densenas-a", 70).input_shape)
    real, opened = FileStore.open, []
    monkeypatch.setattr(FileStore, "open", lambda *given: opened.append(given) or real(*given))

    def batches(memory_bytes, disk_bytes, workers):
        monkeypatch.setattr(image_cache, "MEMORY_BYTES", memory_bytes)
        monkeypatch.setattr(image_cache, "DISK_BYTES", disk_bytes)
        loader = Loader(
            images,
            preprocessing,
            Shard(torch.device("cpu"), workers=workers),
            Augmentation(augment, "both"),
        )
        opened.clear()
        found = list(islice(loader.shuffled(4, 0), 20))
        if cache := loader._decoder.cache:
            assert sum(pixels.nbytes for pixels in cache._in_memory.values()) <= memory_bytes
            assert len(opened) == len(images)
        return found

    expected = batches(0, 0, 0)
    for limits in ((2**30, 0, 1), (100_000, 2**30, 1), (0, 0, 1)):
        torch.testing.assert_close(batches(*limits), expected, atol=0, rtol=0)
