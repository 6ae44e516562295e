"""Other people's checkpoints and ONNX files give the answers that their authors would get."""

import argparse
import collections
import gzip
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import seeded
import torch
from helpers import ROOT, cli, invoke, refused, tiny_space
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn

from densenas.core import DensenasError, ModelFile, load_model
from densenas.core.sources.pretrained.class_names import names_in
from densenas.search import load_data
from densenas.train.engine.distributed import Distributed
from densenas.train.initial_weights import find_start
from densenas.train.tasks.classification.task import Classification
from densenas.train.teachers.distillation import load_vetted
from densenas.train.teachers.predictor import load_predictor

TORCHVISION = json.loads(gzip.decompress((ROOT / "tests/stored/torchvision.json.gz").read_bytes()))
NAMES = "blue", "green", "red"
COLOURS = np.float32([[60, 60, 110], [150, 200, 150], [250, 200, 200]])
PLAIN = "--onnx-mean", "0,0,0", "--onnx-std", "1,1,1"
IMAGES = torch.from_numpy(seeded.images((32, 32)))


def write_colours(names=NAMES, colours=COLOURS, each=12):
    rng = np.random.default_rng(0)
    for name, colour in zip(names, colours, strict=True):
        Path("data", name).mkdir(parents=True)
        for number in range(each):
            pixels = (colour + rng.normal(0, 8, (8, 8, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(f"data/{name}/{number}.png")


def write_onnx(colours=COLOURS, white=1, ends=("Identity",), size=8, metadata=None, **saving):
    """It names the nearest colour. With a `Sigmoid`, it gives the second one's probability."""
    weight, bias = 2 * colours / 255 / white, -np.square(colours / 255).sum(1)
    if "Sigmoid" in ends or "One" in ends:
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[2, 3], keepdims=0),
        helper.make_node("Gemm", ["mean", "w", "b"], ["z"], transB=1),
    ]
    outputs = [helper.make_empty_tensor_value_info(f"y{n}") for n in range(len(ends))]
    for end, output in zip(ends, outputs, strict=True):
        kind, inputs, how = {
            "One": ("Identity", ["z"], {}),
            "ArgMax": ("ArgMax", ["z"], {"axis": 1, "keepdims": 0}),
            "Features": ("Concat", ["mean", "mean"], {"axis": 1}),
            "ZipMap": (
                "ZipMap",
                ["z"],
                {"domain": "ai.onnx.ml", "classlabels_strings": NAMES[::-1]},
            ),
        }.get(end, (end, ["z"], {}))
        nodes.append(helper.make_node(kind, inputs, [output.name], **how))
    graph = helper.make_graph(
        *(
            nodes,
            "g",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 3, size, size])],
        ),
        outputs,
        [numpy_helper.from_array(np.float32(v), n) for n, v in (("w", weight), ("b", bias))],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 2)]
    model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, "m.onnx", **saving)


def top1(*flags):
    return cli("search", "eval", "m.onnx", "--data", "data", *flags)["top1"]


def teach(*flags):
    tiny_space(channels=3).architecture([]).save("net.json")
    quickly = "--steps", 2, "--batch-size", 8, "--augment", "none"
    return "search", "train", "net.json", "--data", "data", *quickly, "--teacher", "m.onnx", *flags


def resnet():
    """A narrow ResNet-18 with no classifier, and 32 features."""
    return {
        key: torch.from_numpy(
            seeded.tensor(
                key, [max(16, n // 16) if axis < 2 and n > 3 else n for axis, n in enumerate(shape)]
            )
        )
        for key, shape in TORCHVISION["resnet18"]["shapes"].items()
        if not key.startswith("fc.")
    }


def feature_maps():
    torch.save(resnet(), "body.pth")
    return load_model("body.pth").network[:-2](IMAGES.repeat(1, 1, 2, 2))


def logits(path):
    return load_predictor(path).network(IMAGES.repeat(1, 1, 2, 2))


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize(
    "text",
    [
        *("b c\na\n", "b c,a", "0 b c\r\n1 a\r\n", "2: a\n1: b c", "0,b c\n1,a", "1. b c\n2. a"),
        *("id,name\n0,b c\n1,a", "a\t1\nb c\t0", '["b c", "a"]', '{"a": 1, "b c": 0}'),
        *("{1: 'a', 0: 'b c'}", '{"id2label": {"0": "b c", "1": "a"}}', "names: ['b c', a]"),
        *("nc: 2\nnames:\n  0: b c\n  1: a\n", "names:\n- b c\n- a\nnc: 2"),
    ],
)
def test_label_files(text):
    assert names_in(text) == ("b c", "a")


@pytest.mark.parametrize("names", [("1 euro", "2 euro"), ("class 0", "class 1"), ("1", "0")])
def test_numbers_that_are_part_of_a_name_stay(names):
    assert names_in("\n".join(names)) == names_in(",".join(names)) == names


@pytest.mark.parametrize(
    "ends", [("ArgMax", "Softmax"), ("Features", "Identity"), ("ArgMax", "ZipMap")]
)
def test_the_scores_are_found_among_several_outputs(ends):
    write_colours()
    write_onnx(COLOURS[::-1] if "ZipMap" in ends else COLOURS, ends=ends)
    assert top1(*PLAIN) == 100


def test_a_label_alone_is_refused():
    write_colours()
    write_onnx(ends=("ArgMax",))
    assert "no score for each class" in refused("search", "eval", "m.onnx", *PLAIN)


@pytest.mark.parametrize("end", ["Sigmoid", "One"])
def test_one_output_is_the_second_class(end):
    write_onnx(COLOURS[:2], ends=(end,))
    colours = torch.from_numpy(COLOURS[:2] / 255)
    found = load_predictor(ModelFile(path="m.onnx", mean=[0] * 3, std=[1] * 3))
    expected = (-torch.cdist(colours, colours).square()).softmax(1)
    given = found.network(colours[..., None, None].expand(2, 3, 8, 8)).softmax(1)
    assert torch.allclose(given, expected, atol=1e-5)


def test_names_in_the_file_order_a_teacher_and_a_rival():
    write_colours()
    names = {"names": str({0: "Red", 1: "Blue", 2: "Green"}), "task": "classify"}
    write_onnx(COLOURS[[2, 0, 1]], metadata=names)
    assert top1() == cli(*teach())["teacher_top1"] == 100
    assert "gets 100.0%" in Path(cli("report", "--rival", "m.onnx")["path"]).read_text()
    rival = load_vetted("m.onnx", load_data("data"), Distributed.join("cpu"))
    assert rival.class_names == ("red", "blue", "green")


@pytest.mark.parametrize(
    ("made", "named"),
    [
        ({"white": 255}, "--onnx-mean 0,0,0 --onnx-std 0.003922,0.003922,0.003922"),
        ({"colours": COLOURS[[1, 2, 0]]}, "--onnx-classes green,red,blue"),
    ],
)
def test_a_wrong_teacher_is_stopped_with_the_flags_that_work(made, named):
    write_colours()
    write_onnx(**made)
    assert f"100% with {named}," in refused(*teach(*PLAIN))
    assert named in refused("run", "--data", "data", "--rival", "m.onnx", *PLAIN)
    assert not Path("run").exists()
    taught = invoke(*teach(*PLAIN, *named.split()), "--json")
    assert json.loads(taught.stdout)["teacher_top1"] == 100


def test_a_teacher_at_chance_is_stopped():
    write_colours()
    write_onnx(COLOURS[[0, 0, 0]])
    assert "where guessing gets 33%. Check --onnx-mean" in refused(*teach(*PLAIN))


@pytest.mark.parametrize("key", [int, str])
def test_numbered_folders_in_either_order(key):
    names = [*map(str, range(12))]
    colours = np.float32([[r, g, b] for r in (30, 130, 230) for g in (50, 200) for b in (50, 200)])
    write_colours(names, colours, each=8)
    write_onnx(colours[[*map(int, sorted(names, key=key))]])
    assert top1(*PLAIN) == cli(*teach(*PLAIN))["teacher_top1"] == 100


def test_weights_beside_an_onnx_file_are_part_of_its_identity():
    file, found = ModelFile(path="m.onnx", mean=[0] * 3, std=[1] * 3), []
    for colours in (COLOURS, COLOURS[::-1]):
        Path("weights").unlink(missing_ok=True)
        write_onnx(colours, save_as_external_data=True, location="weights", size_threshold=0)
        found.append((Path("m.onnx").read_bytes(), load_predictor(file).identity))
    assert found[0][0] == found[1][0] and found[0][1] != found[1][1]


@pytest.mark.parametrize(
    ("prefix", "at", "layers"),
    [
        ("", "fc.", lambda: [nn.Dropout(), nn.Linear(32, 1)]),
        ("", "fc.", lambda: [nn.Linear(32, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)]),
        ("", "fc.", lambda: [nn.Linear(32, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)]),
        ("backbone.", "out.", lambda: [nn.Linear(32, 8), nn.Linear(8, 3)]),
        ("net.encoder.", "net.head.", lambda: [nn.Linear(32, 3)]),
        (
            *("0.model.", "1."),
            lambda: [
                nn.BatchNorm1d(64),
                nn.Linear(64, 8),
                nn.ReLU(),
                nn.BatchNorm1d(8),
                nn.Linear(8, 3),
            ],
        ),
    ],
)
def test_a_head_gives_what_torch_gives(prefix, at, layers):
    torch.manual_seed(0)
    head, maps = nn.Sequential(*layers()), feature_maps()
    features = maps.mean((2, 3))
    features = torch.cat([maps.amax((2, 3)), features], 1) if at == "1." else features
    head(features)  # This moves the norms' statistics.
    torch.save(under(prefix, resnet()) | head.state_dict(prefix=at), "a.pth")
    found, expected = logits("a.pth"), head.eval()(features)
    found = found[:, 1:] - found[:, :1] if expected.shape[1] == 1 else found
    assert torch.allclose(found, expected, atol=1e-4)


def test_a_resnets_children_in_a_sequential():
    numbers = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
    parts = ((*key.split(".", 1), tensor) for key, tensor in resnet().items())
    state, head = {f"body.{numbers[a]}.{b}": tensor for a, b, tensor in parts}, nn.Linear(32, 3)
    safetensors.torch.save_file(state | head.state_dict(prefix="out."), "a.safetensors")
    assert torch.allclose(logits("a.safetensors"), head(feature_maps().mean((2, 3))), atol=1e-4)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({}, "has no classifier"),
        ({"fc.weight": torch.ones(9, 32), "out.weight": torch.ones(3, 32)}, "cannot be read"),
        ({"conv1.weight": torch.ones(4, 3, 3, 3)}, "3×3 stem"),
    ],
)
def test_what_would_compute_something_else_is_refused(more, said):
    torch.save(resnet() | more, "a.pth")
    assert said in refused("search", "eval", "a.pth", "--data", "sample")
    assert refused("export", "onnx", "a.pth") and refused("search", "predict", "a.pth", "a.png")
    with pytest.raises(DensenasError):
        load_predictor(load_model("a.pth"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rough, good: {"state_dict": rough, "state_dict_ema": good},
        lambda rough, good: {"model": rough, "model_ema": under("module.", good)},
        lambda rough, good: {"state_dict": under("net.", rough) | under("ema.ema_model.", good)},
        lambda rough, good: {"a": rough, "ema": {k: good[k] for k in good if "running" not in k}},
    ],
)
def test_averaged_weights_are_taken(wrap, caplog):
    head = nn.Linear(32, 3)
    good = resnet() | head.state_dict(prefix="fc.")
    torch.save(wrap(good | {"fc.bias": torch.ones(3)}, good), "a.pth")
    with caplog.at_level("INFO", "densenas"):
        assert torch.allclose(logits("a.pth"), head(feature_maps().mean((2, 3))), atol=1e-4)
    assert "averaged weights" in caplog.text


@pytest.mark.parametrize(
    "beside",
    [
        {
            "args": argparse.Namespace(img_size=None, input_size=[3, 48, 48], mean=[0.5] * 3),
            "class_to_idx": {"blue": 1, "green": 2, "red": 0},
        },
        {
            "hyper_parameters": {"root": Path("data"), "image_size": 48, "mean": (127.5,) * 3},
            "classes": np.array(["red", "blue", "green"]),
            "counts": collections.defaultdict(list, a=[1]),
        },
    ],
)
def test_a_checkpoint_describes_itself_and_flags_correct_it(beside):
    write_colours()
    torch.save(
        {"state_dict": resnet() | nn.Linear(32, 3).state_dict(prefix="fc."), **beside}, "a.ckpt"
    )
    model = load_model("a.ckpt")
    assert model.class_names == ("red", "blue", "green")
    assert (model.architecture.input_size, model.preprocessing.mean) == ((48, 48), (0.5,) * 3)
    flags = "--checkpoint-size", 32, "--checkpoint-mean", "0,0,0", "--checkpoint-classes", "a,b,c"
    cli(
        "search",
        "train",
        "--init",
        "a.ckpt",
        "--data",
        "data",
        "--steps",
        1,
        "--augment",
        "none",
        *flags,
    )
    kept = load_model("fine-tuned/initial.safetensors")
    assert (kept.class_names, kept.architecture.input_size) == (("a", "b", "c"), (32, 32))
    assert load_model("fine-tuned").preprocessing.mean == (0, 0, 0)


def test_a_start_keeps_each_classs_row_by_name():
    head = nn.Linear(32, 3)
    state = resnet() | head.state_dict(prefix="fc.")
    torch.save({"model": state, "classes": ["red", "blue", "green"]}, "a.pth")
    *_, weight, _ = (
        find_start(None, "a.pth", None, None)[0].weights(Classification(), NAMES).values()
    )
    assert torch.equal(weight, head.weight[[1, 2, 0]])


def test_a_free_input_size_is_timed_at_the_given_one():
    measure = "latency", "measure", "m.onnx", "--max-seconds", 0.05
    write_onnx(size="side")
    assert "Give --input-size" in refused(*measure)
    assert cli(*measure, "--input-size", 8)["measured_ms"] > 0
    write_onnx(size=8)
    assert "built in" in refused(*measure, "--input-size", 16)


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        (123.675, 1, (0.485, 1 / 255)),
        (123.675, 58.395, (0.485, 0.229)),
        (0, 255, (0, 1)),
        (0.485, 0.229, (0.485, 0.229)),
        (0.485, 58.395, None),
    ],
)
def test_a_stored_mean_and_deviation_have_one_unit(mean, std, expected):
    facts = {"pixel_mean": [mean] * 3, "pixel_std": [std] * 3}
    file = ModelFile(path="best.pth").completed(facts, 3, 2)
    assert (file.mean and (file.mean[0], file.std[0])) == (expected and pytest.approx(expected))
