"""A folder store written with the codec alone, so that a test can make it say anything."""

import hashlib
import io

import msgspec

from slimcast_client import Device, Link
from slimcast_client.stores.layout import blobs_prefix, channel_key
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import make_patch
from slimcast_codec.releases.records import Blob, Patch, Record, Release
from slimcast_codec.releases.signing import ChannelFile, SigningKey
from tests.support.packages import tiny_package

IMPATIENT = Link(patience=0)


class Repository:
    """A store with one model, its key, and one device that follows it."""

    def __init__(self, folder, name="model"):
        self.folder, self.name = folder, name
        self.store, self.pub = folder / "store", folder / f"{name}.pub"
        self.device = Device(folder / "device")
        self.key, self.key_list, self.sequence = SigningKey.generate(), None, 0
        self.pub.write_bytes(self.key.public_pem())
        self.record_path = self.store / channel_key(name, "stable")
        self.record_path.parent.mkdir(parents=True)
        (self.store / blobs_prefix(name)).mkdir()

    def blob_path(self, blob):
        return self.store / blobs_prefix(self.name) / blob.sha256

    def add_blob(self, data):
        blob = Blob(hashlib.sha256(data).hexdigest(), len(data))
        self.blob_path(blob).write_bytes(data)
        return blob

    def release(self, seed=0, base=None, **options):
        """Store a package, and a patch to it from release `base`, without offering it."""
        path, patches = tiny_package(self.folder / "draft.slim", seed, **options), ()
        with Package(path) as package:
            if base:
                with Package(self.blob_path(base.package)) as old:
                    make_patch(old, package, patch := io.BytesIO())
                patches = (Patch(base.id, self.add_blob(patch.getvalue())),)
        model = Blob(package.model_sha256, package.model_bytes)
        return Release(self.add_blob(path.read_bytes()), package.version, model, patches)

    def offer(self, release, **fields):
        self.sequence += 1
        fields = {"name": self.name, "channel": "stable", "sequence": self.sequence, **fields}
        signed = self.key.sign(Record(stable=release, **fields))
        draft = self.folder / "draft.json"
        draft.write_bytes(msgspec.json.encode(ChannelFile(signed, self.key_list)))
        draft.replace(self.record_path)
        return release

    def publish(self, seed=0, **options):
        return self.offer(self.release(seed, **options))

    def install(self, seed=0, **options):
        release = self.publish(seed, **options)
        self.update()
        return release

    def update(self, store=None, **options):
        options = {"trust": self.pub, "link": IMPATIENT, **options}
        return self.device.update(store or self.store, self.name, **options)

    def update_arguments(self, store=None):
        place = ["--trust", self.pub, "--dir", self.device.directory]
        return [str(word) for word in ("update", store or self.store, self.name, *place)]

    def serves(self, release):
        """Whether the active file is this release's, judged without letting the device mend it."""
        status = self.device.status(self.name, verify=False)
        return status.release == release.id and file_sha256(status.path) == release.model.sha256

    def files(self, pattern="*"):
        return sorted(path for path in self.device.directory.rglob(pattern) if path.is_file())
