"""`slimcast.toml`, and the workflow that runs it."""

import re
from pathlib import Path

import pytest

from slimcast_server import publishing
from slimcast_server.cli.release_file import read_plan
from slimcast_server.releasing import ReleaseError

ROOT = Path(__file__).parents[3]
LEAST = 'name = "det"\nmodel = "m.onnx"\nstore = "fleet"\nkey = "k.key"\ndata = "frames"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, least=LEAST):
        (tmp_path / "slimcast.toml").write_bytes(
            f"\ufeff{least}{text}".replace("\n", "\r\n").encode()
        )
        return read_plan(tmp_path / "slimcast.toml")

    return read


def test_each_key_is_the_option_of_its_name(read, tmp_path):
    plan = read(
        """for = ["cpu", "jetpack7:int8"]
        size = "2MB"
        max-drift = inf
        fp32 = true
        head = "mine.toml"
        preprocess = "YOLO"
        mean = [0.4, 0.5, 0.6]
        max_drop = 2
        link = [[5, 40]]
        labels = "val.json"
        rollout = 5
        encrypt = "env:SECRET"
        secret = ["old.secret"]
        trust = "release.pub"
        watch = true
        steps = [20, 100]
        timeout = 60"""
    )
    images = plan.pack.pop("preprocess")
    assert (images.preset, images.mean) == ("yolo", (0.4, 0.5, 0.6))
    assert plan.pack == {
        "targets": "cpu,jetpack7:int8",
        "size": 2_000_000,
        "max_drift": float("inf"),
        "fp16": False,
        "head": str(tmp_path / "mine.toml"),
    }
    assert (plan.report["max_drop"], plan.report["links"][0].delay_ms) == (2, 40)
    secrets = (str(tmp_path / "old.secret"),)
    assert plan.publish == {"rollout": 5, "encrypt": "env:SECRET", "secrets": secrets}
    assert plan.watch == {"policy": publishing.Policy(steps=(20, 100)), "timeout": 60}
    paths = plan.model, plan.store, plan.key, plan.data, plan.labels, *plan.trust, plan.output
    assert {Path(path).parent for path in paths} == {tmp_path}


@pytest.mark.parametrize(
    "text, error",
    [
        ("max_dorp = 1", "write `max_drop`"),
        ("targets = []", "write `for`"),
        ("[pack]\nratio = 9", "`pack` is not a key"),
        ('label = "1"', "with --label"),
        ("max_drop = 101", "`max_drop` is wrong"),
        ("max_drop = 1\nmax-drop = 9", "another key"),
        ("ratio = true", "must be a number"),
        ('lossless = "no"', "true or false"),
        ("for = []", "empty list"),
        ("soak = 5", "needs `watch = true`"),
        ("watch = true\nrollout = 100", "no rollout to watch"),
        ("ratio = ", "not TOML"),
    ],
)
def test_a_slip_is_named(read, text, error):
    with pytest.raises(ReleaseError, match=error):
        read(text)


def test_a_secret_in_the_file_is_refused_and_not_shown(read, tmp_path):
    secret = publishing.make_secret(tmp_path / "a").secret.read_text().strip()
    key = publishing.keygen(tmp_path / "a").private.read_text()
    for text, hidden in [
        (f'{LEAST}encrypt = "{secret}"', secret[-20:]),
        (f'{LEAST}encrypt = "\\u0053{secret[1:]}"', secret[-20:]),
        (LEAST.replace('"k.key"', f'"""{key}"""'), key.splitlines()[1][-20:]),
        (f'{LEAST}aws_secret_access_key = "hunter2"', "hunter2"),
        (LEAST.replace("fleet", "s3://me:hunter2@bucket"), "hunter2"),
    ]:
        with pytest.raises(ReleaseError, match=r"environment|env:NAME") as caught:
            read(text, "")
        assert hidden not in str(caught.value)


def test_the_examples_can_be_read(read):
    examples = re.findall(
        r"```toml\n(.*?)```", (ROOT / "docs/reference/release.md").read_text(), re.DOTALL
    )
    assert examples and all(read(each, "").name for each in examples)
