"""A real S3 server on loopback, and AWS settings that can reach nothing else."""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

SAFE_AWS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@dataclass(frozen=True)
class S3Server:
    port: int
    is_minio: bool

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self):
        import boto3

        return boto3.client("s3", endpoint_url=self.url)

    def new_store(self, bucket):
        self.client().create_bucket(Bucket=bucket)
        return f"s3://{bucket}/fleet"


def available():
    return bool(shutil.which("minio") or find_spec("moto"))


def reserved_port():
    """A port that refuses connections until a server that is told of it listens there.

    It stays bound while this process lives, so Linux hands it to no test on another worker.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def wait_for(condition, what, seconds=120):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.02)
    return result


@contextmanager
def s3_server(folder):
    import urllib3

    server = S3Server(reserved_port(), is_minio=bool(shutil.which("minio")))
    if server.is_minio:
        command = ["minio", "server", folder / "data", "--certs-dir", folder / "certs"]
        command += ["--address", f"127.0.0.1:{server.port}"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)]
    environment = {
        **os.environ,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": SAFE_AWS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": SAFE_AWS["AWS_SECRET_ACCESS_KEY"],
    }
    health = server.url + ("/minio/health/cluster" if server.is_minio else "/")

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return urllib3.PoolManager(retries=False).request("GET", health).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            wait_for(ready, "the S3 server")
            yield server
        finally:
            process.kill()
            process.wait()
