import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import cli, invoke, made_up_table, refused, small_parent, tiny_space, write_folders

from densenas.core import load_architecture, load_model, load_space
from densenas.core.storage.run_folder import RunFolder, set_aside_stale_exports
from densenas.export import export
from densenas.export import portable as onnx_file
from densenas.latency import BackendSettings, build_table
from densenas.search import SearchSettings, TrainSettings, search, train


def test_a_run_exports_with_its_classes_and_any_batch(finished):
    result = cli("export", "onnx", "--dynamic-batch")
    assert result["error_percent"] == pytest.approx(
        100 * (result["predicted_ms"] / result["measured_ms"] - 1)
    )
    session, model = onnxruntime.InferenceSession("run/model.onnx"), load_model("run")
    images = torch.randn(3, 1, 12, 12)
    logits = session.run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(logits, model.network(images).detach(), atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["class_names"])) == model.class_names
    assert cli("export", "onnx", "--dynamic-batch") == result
    assert "--force" in refused("export", "onnx")
    assert cli("export", "onnx", "--force")["sha256"] != result["sha256"]


def test_max_error_is_an_exit_status(finished):
    assert invoke("export", "onnx", "--max-error", 1000).exit_code == 0
    assert "over --max-error" in refused("export", "onnx", "--max-error", 0)
    flags = ["--batch-size", 2, "--out", "b.onnx", "--max-error", 1000]
    assert "not comparable" in refused("export", "onnx", *flags)


def test_a_model_that_no_longer_matches_its_run_is_refused(finished):
    load_architecture("run").replace(tail_width=24).save("run/arch.json")
    assert "another architecture" in refused("export", "onnx")


def test_random_weights_never_lie_under_the_name_of_a_model(finished):
    Path("run/model.safetensors").rename("kept")
    said = invoke("export", "onnx")
    assert "weights are random" in said.stdout and "search train run" in said.stdout + said.stderr
    assert [path.name for path in Path("run").glob("*.onnx")] == ["untrained.onnx"]
    metadata = {p.key: p.value for p in onnx.load("run/untrained.onnx").metadata_props}
    assert metadata["weights"] == "random"
    assert all(name.startswith("untrained") for name in json.loads(metadata["class_names"]))
    Path("kept").rename("run/model.safetensors")
    assert cli("export", "onnx")["path"] == "run/model.onnx"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def test_nothing_of_a_replaced_model_stays_and_nothing_of_the_users_is_lost(finished):
    before = contents("run")
    for flags in ([], ["--bgr"], ["--out", "run/mine.onnx"], ["--input-size", 16]):
        cli("export", "onnx", *flags)
    cli("export", "onnx", "--backend", "onnxruntime", "--precision", "int8", "--out", "run/8.onnx")
    cli("report", "--rival", "run/mine.onnx")
    Path("run/model-example/build").mkdir()
    for name in ("notes.txt", "model-example/classify.py", "model-example/build/classify"):
        Path("run", name).write_text("mine")
    made = contents("run")
    set_aside_stale_exports(RunFolder("run"))
    assert contents("run") == made

    Path("run/model.safetensors").unlink()  # As `search train --force` does.
    set_aside_stale_exports(RunFolder("run"))
    left = {path.name for path in Path("run").iterdir()} - {path.parts[0] for path in before}
    assert left == {"notes.txt", "earlier-1"}
    lost = made.items() - contents("run").items() - contents("run/earlier-1").items()
    assert {path.name for path, _ in lost} == {"model.safetensors", "report.html"}


def test_an_export_clears_away_the_files_of_a_model_that_was_swapped_by_hand(finished):
    old = cli("export", "onnx")
    cli("export", "onnx", "--input", "uint8")
    replace(load_model("run"), temperature=9).save("run/model.safetensors")
    assert cli("export", "onnx")["sha256"] != old["sha256"]
    assert not [*Path("run").glob("*uint8*")] and Path("run/earlier-1/model.uint8.onnx").exists()


def test_a_network_that_has_lost_its_inherited_weights_is_not_trained_from_scratch():
    load_space(small_parent()).parent(32).save("cut.json")
    assert "cut.safetensors does not hold" in refused(
        "search", "train", "cut.json", "--data", "sample", "--steps", 1
    )
    data = write_folders(Path("d"))
    on_purpose = train(load_architecture("cut.json"), data, TrainSettings(steps=1))
    assert cli("search", "train", "run", "--steps", 1)["top1"] == on_purpose.top1


def test_a_file_of_the_users_is_not_replaced():
    tiny_space().architecture([]).save("mine.json")
    Path("mine-untrained.onnx").write_text("precious")
    assert "--force" in refused("export", "onnx", "mine.json")
    assert Path("mine-untrained.onnx").read_text() == "precious"


def test_away_from_the_device_it_is_predicted_only_and_fp16_is_in_the_graph(monkeypatch):
    space = tiny_space()
    table, network = made_up_table(space), space.architecture([(2, ["mbconv_k5_t2"])])
    half = table.replace(conditions=table.conditions.replace(precision="fp16"))
    result = export("onnx", network, "half.onnx", half)
    assert (result.predicted_ms, result.measured_ms) == (table.total_ms(network), None)
    tensors = onnx.load("half.onnx").graph.initializer
    assert {t.data_type for t in tensors if "novelty" not in t.name} == {onnx.TensorProto.FLOAT16}
    # Without ONNX Runtime, ONNX's own evaluator checks the file.
    monkeypatch.setattr(onnx_file, "is_installed", lambda name: False)
    assert 0 < export("onnx", network, "full.onnx", table).parity_error < 1e-4


def test_resnet_goes_from_table_to_export(monkeypatch):
    monkeypatch.setattr("densenas.latency.tables.work._NEW_NETWORKS", (1, 1))
    monkeypatch.setattr("densenas.latency.tables.work._REFERENCE_SHARES", (0.1,))
    space = load_space("resnet").adapt(32, classes=10)
    space = space.replace(blocks=[b.replace(width=b.width // 4) for b in space.blocks])
    table = build_table(space, settings=BackendSettings(backend="onnxruntime"), max_seconds=0.1)
    found = search(
        table,
        "sample",
        SearchSettings(
            steps=3,
            batch_size=4,
            validation_fraction=0.01,
            target=3 * table.total_ms(table.references[0]),
        ),
        measure=False,
        margin_percent=0,
    )
    assert export("onnx", "run").predicted_ms == pytest.approx(found.predicted_ms)
