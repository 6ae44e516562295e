import time
from pathlib import Path

import pytest
from helpers import TINY_TOML, all_choices, brightness_data, cli, invoke, refused, tiny_space

from densenas.core import DensenasError, load_architecture, load_space, write_space
from densenas.core.spaces.dense import preset_names
from densenas.core.spaces.encoding import Encoding
from densenas.search import search
from densenas.search.select.viterbi import dearest_below
from densenas.search.settings import SearchSettings


def test_published_spaces_have_their_published_sizes():
    mobile, resnet = (cli("space", "show", name) for name in ("mobile", "resnet"))
    assert (mobile["blocks"], mobile["edges"], mobile["paths"]) == (17, 54, 15456)
    assert (resnet["blocks"], resnet["edges"]) == (21, 87)


@pytest.mark.parametrize(
    ("name", "space", "macs", "params"),
    [
        ("densenas-a", "mobile", 251_334_416, 4_767_920),
        ("densenas-b", "mobile", 313_580_096, 5_584_080),
        ("densenas-c", "mobile", 360_808_256, 6_134_144),
        ("densenas-v1-a", "mobile-wide", 501_390_016, 7_890_752),
        ("mobilenet-v2", None, 300_774_272, 3_504_872),
    ],
)
def test_published_networks(name, space, macs, params):
    shown = cli("arch", "show", name)
    assert (shown["macs"], shown["params"]) == (macs, params)
    if space:
        assert set(load_architecture(name).segments) <= set(load_space(space).segments())


def test_segments_paths_and_range_agree_with_enumeration():
    space = tiny_space(input_size=(13, 20))
    encoding = Encoding(space)
    choices = list(all_choices(encoding))
    networks = [encoding.architecture(choice) for choice in choices]
    assert {part for network in networks for part in network.segments} == set(space.segments())
    assert len({choice.edges for choice in choices}) == space.path_count
    macs, counts = encoding.costs(lambda part: part.macs), [network.macs for network in networks]
    assert [macs.of(choice) for choice in choices] == counts
    assert encoding.cost_range(macs) == (min(counts), max(counts))


@pytest.mark.parametrize("name", preset_names())
def test_a_written_space_reads_back(name):
    write_space(load_space(name), f"{name}.toml")
    assert load_space(f"{name}.toml") == load_space(name)


def test_init_keeps_an_edited_file():
    cli("space", "init", "--from", "small", "--input-size", "40x64")
    assert load_space("space.toml").input_size == (40, 64)
    assert "--force" in refused("space", "init")


def test_a_space_as_windows_saves_it():
    Path("tiny.toml").write_bytes(TINY_TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_space("tiny.toml") == tiny_space()
    Path("tiny.toml").write_bytes(TINY_TOML.encode("utf-16"))
    assert "UTF-8" in refused("space", "show", "tiny.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width = 16, reduction = 4", "width = 16, reduction = 32", "block 3 .* unreachable"),
        ("mbconv_k5_t2", "mbconv_k4_t2", "unknown op 'mbconv_k4_t2'"),
        ("max_jump", "max_jmup", "unknown key 'max_jmup'"),
        ("stacking = 2", "stacking = 2000000000", "less than or equal to 32"),
        ("input_size = 12", "input_size = 1000000", "less than or equal to 4096"),
        ('"conv_k3"', "“conv_k3”", "straight quotes"),
    ],
)
def test_a_bad_space_names_its_fault(old, new, message):
    Path("bad.toml").write_text(TINY_TOML.replace(old, new))
    with pytest.raises(DensenasError, match=message):
        load_space("bad.toml")


def test_a_huge_space_is_refused_without_being_walked():
    began = time.process_time()
    with pytest.raises(DensenasError, match="at most 64"):
        tiny_space(blocks=[{"width": 8, "reduction": 2}] * 5000, max_jump=5000)
    assert time.process_time() - began < 20


def test_a_block_offers_its_own_ops_everywhere():
    blocks = [block.model_dump() for block in tiny_space().blocks]
    blocks[0]["ops"] = ["fused_k3_t2", "mbconv_k5_t2"]
    space = tiny_space(blocks=blocks)
    encoding = Encoding(space)
    choices = list(all_choices(encoding))
    networks = [encoding.architecture(choice) for choice in choices]
    offered = {
        w: {op for n in networks for b in n.blocks if b.width == w for op in b.ops} for w in (8, 12)
    }
    assert offered == {8: {"fused_k3_t2", "mbconv_k5_t2"}, 12: {"mbconv_k3_t1", "mbconv_k5_t2"}}
    assert set(space.segments()) == {part for network in networks for part in network.segments}
    costs, macs = encoding.costs(lambda part: part.macs), sorted({n.macs for n in networks})
    assert encoding.cost_range(costs) == (macs[0], macs[-1])
    for most in macs[::7]:
        assert dearest_below(encoding, costs, most + 0.5) == most
    found = search(space, brightness_data(), SearchSettings(steps=12, batch_size=8))
    assert found.architecture.replace(classes=10) in networks
    write_space(space, "tiny.toml")
    assert load_space("tiny.toml") == space
    assert "fused_k3_t2" in invoke("space", "show", "tiny.toml").stdout


def test_the_gpu_preset_offers_fused_blocks_early_only():
    space = load_space("gpu")
    for index, block in enumerate(space.blocks, 1):
        families = {op.partition("_")[0] for op in space.ops_of(index)}
        assert families == ({"fused", "mbconv"} if block.reduction <= 8 else {"mbconv"})
