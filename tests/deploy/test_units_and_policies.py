"""The files in deploy/, checked by the programs that will read them."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import ClientError
from msgspec.structs import replace

from slimcast_client.agent.config import ModelConfig, load_config
from slimcast_client.agent.loop import Agent
from slimcast_server import publishing
from tests.support.s3 import SAFE_AWS
from tests.support.site import NAME, Site

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT = (DEPLOY / "slimcast-agent.service").read_text()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "slimcast-agent.service"
    unit.write_text(UNIT.replace("/opt/slimcast/bin", str(Path(sys.executable).parent)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert unit.name not in result.stdout + result.stderr  # an unknown setting is only a warning


def test_the_unit_has_no_setting_that_is_known_to_hide_the_gpu():
    settings = dict(line.split("=", 1) for line in UNIT.splitlines() if line[:1].isalpha())
    hiding = {"PrivateDevices", "DeviceAllow", "DevicePolicy", "ProtectClock", "ProcSubset"}
    assert not {*hiding, "PrivateUsers", "MemoryDenyWriteExecute"} & settings.keys()
    assert {"video", "render"} <= set(settings["SupplementaryGroups"].split())


@pytest.fixture
def become(s3, bucket, tmp_path, monkeypatch):
    """Take on the credentials of a new MinIO user who has one of the policies."""
    if not s3.is_minio or not shutil.which("mc"):
        pytest.skip("needs minio and its client, mc")
    admin = f"{SAFE_AWS['AWS_ACCESS_KEY_ID']}:{SAFE_AWS['AWS_SECRET_ACCESS_KEY']}"
    environment = {
        **os.environ,
        "MC_HOST_test": s3.url.replace("//", f"//{admin}@"),
        "MC_CONFIG_DIR": str(tmp_path / "mc"),
        "MC_UPDATE": "off",
    }

    def become(role):
        user, policy = f"{role}-{secrets.token_hex(4)}", tmp_path / "policy.json"
        text = (DEPLOY / f"iam/{role}.json").read_text()
        policy.write_text(text.replace("BUCKET", bucket.split("/")[2]))
        for words in (
            ["policy", "create", "test", user, policy],
            ["user", "add", "test", user, "user-secret"],
            ["policy", "attach", "test", user, "--user", user],
        ):
            subprocess.run(["mc", "admin", *words], env=environment, check=True)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", user)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "user-secret")
        return user

    return become


def assert_denied(bucket, *requests):
    client = boto3.Session().client("s3")
    for method, key in requests:
        with pytest.raises(ClientError, match="AccessDenied"):
            getattr(client, method)(Bucket=bucket.split("/")[2], **({"Key": key} if key else {}))


@pytest.mark.usefixtures("no_child")
def test_the_policies_allow_all_that_is_needed_and_no_more(tmp_path, bucket, become):
    site, record = Site(tmp_path, bucket), "fleet/models/model/channels/stable.json"
    root = publishing.keygen(tmp_path / "root")
    become("publisher")
    publishing.set_keys(bucket, root=root.private, key=site.pair.private)
    release, _ = site.publish(1), site.publish(2)
    site.do(publishing.rollback)
    assert publishing.gc(bucket, NAME, keep=0).removed
    assert_denied(
        bucket,
        ("delete_object", record),
        ("put_object", "fleet/reports/unit/model.json"),
        ("put_object", "elsewhere"),
    )

    device = become("device")
    sample = load_config(shutil.copy(DEPLOY / "agent.toml", tmp_path))
    mine = {"store": bucket, "dir": str(tmp_path / "device"), "models": (ModelConfig(NAME),)}
    Agent(replace(sample, device_id=device, **mine)).poll()
    assert_denied(
        bucket,
        ("put_object", record),
        ("delete_object", f"fleet/models/model/blobs/{release}"),
        ("put_object", "fleet/reports/neighbour/model.json"),
        ("get_object", f"fleet/reports/{device}/model.json"),
        ("list_objects_v2", None),
    )

    become("publisher")
    (sighting,) = publishing.fleet(bucket, NAME).devices
    assert (sighting.device, sighting.report.release) == (device, release)
