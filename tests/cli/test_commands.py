import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY_TOML, cli, invoke, made_up_table, refused, tiny_space, write_folders


def test_no_help_page_imports_torch():
    Path("densenas.toml").write_text("data = 'sample'")
    code = """
import sys
from densenas.cli.main import densenas
def walk(command, words):
    densenas([*words, "--help"], standalone_mode=False)
    for name, inner in getattr(command, "commands", {}).items():
        walk(inner, [*words, name])
walk(densenas, [])
assert "torch" not in sys.modules
"""
    assert "--target-ms" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_settings_file_gives_defaults_and_flags_win():
    made_up_table(tiny_space()).save("my table.json")
    write_folders(Path("pets"))
    lines = ["data = 'pets'", "lut = 'my table.json'", "[search.run]"]
    lines += ["steps = 3", "target-ms = 0.4", "no_measure = true"]
    Path("densenas.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = cli("search", "run", "--steps", 4)
    assert (result["target"], result["history"][-1]["step"]) == (0.4, 4)
    assert json.loads(Path("run/search-settings.json").read_text())["data"]["classes"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[search.run]\nepocs = 3", "no setting 'epocs'"),
        ("[serach.run]\nepochs = 3", "'serach' is not a command's section"),
        ("epochs = 3", "'epochs' is not a command's section"),
        ("[search.run]\nepochs = 'many'", "not a valid integer"),
        ('data = "C:\\Users\\me"', "Windows path"),
    ],
)
def test_a_bad_settings_file_names_its_fault(text, message):
    Path("densenas.toml").write_text(text)
    assert message in refused("search", "run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search run", "latency build-lut"),
        ("search train", "search run"),
        ("search derive", "search run"),
        ("search compare", "search run"),
        ("export onnx", "search run"),
        ("report", "holds no run"),
        ("run", "--data"),
        ("latency show nowhere.json", "Cannot read"),
        ("latency build-lut --backend tvm", "onnxruntime"),
        ("latency build-lut --input-size 0", "input_size"),
        ("latency build-lut --batch-size 0", "batch_size"),
        ("search run --macs --space small --target-ms 3", "needs a table"),
        ("search run --macs --target-mmacs nan", "not of the form"),
        ("search run --macs --target-mmacs 9:3", "low to high"),
        ("search run --macs --device tpu", "no device"),
        ("search run --macs --preset fast", "No preset"),
        ("search eval densenas-a", "no trained weights"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message):
    assert message in refused(*arguments.split())


def test_macs_stand_in_for_a_table_and_the_next_command_is_quoted():
    Path("tiny.toml").write_text(TINY_TOML)
    result = invoke(
        "search",
        "run",
        "--space",
        "tiny.toml",
        "--target-mmacs",
        0.03,
        "--steps",
        3,
        "--out",
        "a; b",
    )
    assert "Next: search train 'a; b'" in result.stderr
    assert "No --data was given" in result.stderr
    assert 28_500 <= cli("arch", "show", "a; b")["macs"] <= 30_000


def test_run_does_everything_and_then_repeats_its_result():
    Path("tiny.toml").write_text(TINY_TOML)
    write_folders(Path("pets"), each=30, size=(10, 12))
    flags = [
        "--data",
        "pets",
        "--space",
        "tiny.toml",
        "--max-seconds",
        0.2,
        "--search-epochs",
        5,
        "--epochs",
        40,
        "--no-measure",
        "--margin",
        0,
    ]
    result = cli("run", *flags)
    assert result["top1"] == 100
    assert result["predicted_ms"] > 0 and result["measured_ms"] is None
    assert all(Path(file).exists() for file in result["files"])
    assert cli("run", *flags) == result
    answers = cli("search", "predict", "run", "pets/cat/00.png", "pets/dog/00.png")["predictions"]
    assert [answer["label"] for answer in answers] == ["cat", "dog"]
    assert "Cannot read tiny.toml" in refused("search", "predict", "run", "tiny.toml")
