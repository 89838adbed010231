"""Fixed keys and documents, from which the files in tests/golden/store and device were made."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from slimcast_codec.releases.encryption import Secret
from slimcast_codec.releases.records import Blob, KeyList, Patch, Record, Release, Rollout
from slimcast_codec.releases.signing import SigningKey

GOLDEN = Path(__file__).parent.parent / "golden"

ROOT, KEY, OTHER = (
    SigningKey(Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32)) for n in (1, 2, 3)
)
SECRET = Secret(bytes([4]) * 32)
OLD = Release(Blob("a" * 64, 3000), 1, Blob("b" * 64, 45000))
NEW = Release(Blob("c" * 64, 3100), 1, Blob("d" * 64, 45000), (Patch(OLD.id, Blob("e" * 64, 90)),))
KEY_LIST = KeyList(1700000000, (KEY.public,))
RECORD = Record(
    name="model",
    channel="stable",
    epoch=KEY_LIST.epoch,
    sequence=7,
    stable=OLD,
    candidate=Rollout(NEW, 25.0, "0123456789abcdef"),
    history=Blob("f" * 64, 800),
)
