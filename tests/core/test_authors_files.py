import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import AUTHORS, cli, needs_authors, refused
from torch import nn

from densenas.core import load_architecture, load_model
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.latency import import_table
from densenas.search.select.viterbi import best_within

LIST = AUTHORS / "lat_list_densenas_mbv2_xp32"
RES = "[[32, 8], 'bottle_neck', ['skip_connect'], 1, 2]|\r\n"


@needs_authors
def test_their_net_config_is_densenas_c_and_writes_back():
    assert load_architecture(AUTHORS / "net_config") == load_architecture("densenas-c")
    cli("arch", "convert", "densenas-c", "net_config")
    assert Path("net_config").read_text().split() == (AUTHORS / "net_config").read_text().split()


@needs_authors
@pytest.mark.parametrize(("name", "paper_ms"), [("a", 13.6), ("b", 15.4), ("c", 17.9)])
def test_their_table_predicts_the_paper_and_meets_its_targets(name, paper_ms):
    cli("latency", "import", LIST)
    assert cli("latency", "predict", f"densenas-{name}")["predicted_ms"] == pytest.approx(
        paper_ms, 0.03
    )
    assert cli("latency", "measure", f"densenas-{name}")["measured_ms"] is None
    table = import_table(LIST)
    encoding, rng = Encoding(table.space), np.random.default_rng(0)
    distribution = Distribution(encoding, rng.normal(size=encoding.allowed.shape))
    found = best_within(distribution, encoding.costs(table.cost_ms), 0.95 * paper_ms, paper_ms, 100)
    networks = {encoding.architecture(choice) for choice in found}
    assert len(networks) == 100
    assert all(0.95 * paper_ms <= table.total_ms(network) <= paper_ms for network in networks)


@needs_authors
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda values: json.dumps(values[:3]), "expected 4 items"),
        (lambda values: json.dumps([-1, *values[1:]]), "not a positive"),
        (lambda values: json.dumps([float("nan"), *values[1:]]), "not a positive"),
        (lambda values: "[open('ran', 'w')]", "plain list of numbers"),
    ],
)
def test_a_bad_list_leaves_the_old_table(damage, message):
    cli("latency", "import", LIST)
    before = Path("lut.json").read_bytes()
    Path("bad").write_text(damage(json.loads(LIST.read_text())))
    assert message in refused("latency", "import", "bad", "--force")
    assert Path("lut.json").read_bytes() == before
    assert not Path("ran").exists()


class TheirResNet(nn.Module):
    """`RES` in plain torch, with its tensors in the order that the authors store them."""

    def __init__(self):
        super().__init__()

        def conv(cin, cout, kernel, stride):
            return nn.Conv2d(cin, cout, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(
                cout
            )

        self.stem = nn.Sequential(*conv(3, 32, 3, 2), nn.ReLU6())
        self.branch = nn.Sequential(
            *conv(32, 8, 1, 1), nn.ReLU(), *conv(8, 8, 3, 2), nn.ReLU(), *conv(8, 32, 1, 1)
        )
        self.shortcut = nn.Sequential(*conv(32, 32, 1, 2))
        self.classifier = nn.Linear(32, 1000)

    def forward(self, x):
        x = self.stem(x)
        return self.classifier((self.branch(x) + self.shortcut(x)).relu().mean((2, 3)))


def test_their_weights_import_as_a_model():
    theirs, images = TheirResNet(), torch.randn(2, 3, 32, 32)
    theirs(3 * images + 1)
    torch.save({f"module.{k}": v for k, v in theirs.eval().state_dict().items()}, "weights.pt")
    Path("net_config").write_bytes(RES.encode("utf-8-sig"))
    cli("arch", "convert", "net_config", "model.safetensors")
    torch.testing.assert_close(load_model("model.safetensors").network(images), theirs(images))
    cli("arch", "convert", "model.safetensors", "again")
    assert load_architecture("again") == load_architecture("net_config")
    Path("net_config").write_text(RES.replace("8]", "16]"))
    assert "does not fit" in refused("export", "onnx", "weights.pt")


@pytest.mark.parametrize(
    "text",
    ["[[16, 16], 'mbconv_k3_t1', [], 0, 1]|", "[open('ran', 'w')]", "[[1, 2]", "[[]]", "[5]"],
)
def test_a_bad_net_config_is_refused(text):
    Path("net_config").write_text(text)
    assert "not a whole net_config" in refused("arch", "show", "net_config")
    assert not Path("ran").exists()
