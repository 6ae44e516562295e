"""The real client against a hub of the test's own, which works and fails as the real one does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import small_parent
from hub import serving

# The client reads its settings on import, and would wait between its retries.
SHOW = """
import sys, time
time.sleep = lambda seconds: None
from densenas.core import load_architecture
from densenas.core.errors import UnavailableError
try:
    print(load_architecture(sys.argv[1]).classes)
except UnavailableError as error:
    print(error)
"""


@pytest.fixture
def hub():
    Path("hub/timm").mkdir(parents=True)
    Path(small_parent()).rename("hub/timm/small")
    with serving("hub") as server:
        yield server


def show(hub, name="timm/small", **variables):
    kept = {
        k: v for k, v in os.environ.items() if not (k.startswith("HF_") or "proxy" in k.lower())
    }
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": "hf", **variables}
    command = [sys.executable, "-c", SHOW, name]
    return subprocess.check_output(command, env=kept | own, text=True, stderr=subprocess.STDOUT)


@pytest.mark.parametrize(
    ("server", "variables", "reason"),
    [
        ({}, {"name": "timm/smal"}, "Repository Not Found"),
        ({"fails_with": 503}, {}, "503"),
        ({"drops": True}, {}, "without sending complete message body"),
        ({}, {"HF_HUB_OFFLINE": "1"}, "offline mode is enabled"),
        ({}, {"HF_ENDPOINT": "https://{}", "HTTPS_PROXY": "http://{}"}, "407"),
        ({}, {"ALL_PROXY": "socks://{}"}, "proxy URL"),
    ],
)
def test_each_failure_gives_the_clients_own_reason(hub, server, variables, reason):
    vars(hub).update(server)
    said = show(hub, **{k: v.format(hub.address) for k, v in variables.items()})
    ours, _, theirs = said.splitlines()[-1].partition("The hub's client says:")
    assert "--space" in ours and reason in theirs


@pytest.mark.parametrize(
    ("variables", "route"),
    [({}, "/xorb/"), ({"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_SYMLINKS": "1"}, "/cdn/")],
)
def test_weights_arrive_and_damaged_ones_are_fetched_again(hub, variables, route):
    assert show(hub, **variables).endswith("125\n")
    assert any(path.startswith(route) for _, path, _ in hub.requests)
    asked = len(hub.requests)
    assert show(hub, **variables) == "125\n" and len(hub.requests) == asked

    [weights] = Path("hf").rglob("model.safetensors")
    whole = weights.read_bytes()
    assert whole == Path("hub/timm/small/model.safetensors").read_bytes()
    weights.chmod(0o644), weights.write_bytes(whole[:-8] + bytes(8))
    said = show(hub, HF_HUB_OFFLINE="1", **variables)
    assert "has changed since it was downloaded" in said and "Cannot get" in said
    assert show(hub, **variables).endswith("125\n") and weights.read_bytes() == whole


def test_only_the_files_are_asked_for_unless_the_user_allows_telemetry(hub):
    show(hub)
    assert not any("torch" in agent or method == "POST" for method, _, agent in hub.requests)
    show(hub, HF_HUB_DISABLE_TELEMETRY="0", HF_HOME="other")
    assert any("torch" in agent for *_, agent in hub.requests)


def test_weights_that_another_program_fetched_load_offline_without_a_cache_to_write(hub):
    show(hub, DENSENAS_CACHE="another")
    Path("file").touch()
    assert show(hub, HF_HUB_OFFLINE="1", DENSENAS_CACHE="file/cache") == "125\n"
