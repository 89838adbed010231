"""Making keys, and changing them over the air."""

import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from slimcast_client.errors import MissingError, NotInstalledError
from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.records import MAX_SEQUENCE, Record
from slimcast_codec.releases.signing import ChannelFile, SigningKey
from slimcast_codec.releases.trust import ReplayError, UntrustedKeyError
from slimcast_server import publishing
from slimcast_server.publishing import PublishError, UnverifiedError, keys
from tests.support.site import Site

pytestmark = pytest.mark.usefixtures("no_child")


class RootedSite(Site):
    def __init__(self, folder):
        super().__init__(folder, folder / "store")
        self.root, self.next = (publishing.keygen(folder / name) for name in ("root", "next"))
        self.record = Path(self.store, "models/model/channels/stable.json")

    def set_keys(self, pair, **options):
        return publishing.set_keys(self.store, root=self.root.private, key=pair.private, **options)

    def update(self, device="device"):
        return super().update(device, root=self.root.public)

    def forge(self, **changes):
        """Sign an altered record with the first release key, as its thief could."""
        file = msgspec.json.decode(self.record.read_bytes(), type=ChannelFile)
        record = msgspec.structs.replace(file.record.open(Record, ""), **changes)
        signed = SigningKey.from_pem(self.pair.private.read_bytes(), "").sign(record)
        self.record.write_bytes(msgspec.json.encode(ChannelFile(signed, file.key_list)))


@pytest.fixture
def site(tmp_path):
    return RootedSite(tmp_path)


def test_keygen_writes_a_private_file_and_overwrites_neither(tmp_path):
    pair = publishing.keygen(tmp_path / "keys/v1.2")
    assert (pair.private.name, stat.S_IMODE(pair.private.stat().st_mode)) == ("v1.2.key", 0o600)
    for kept in (pair.private, pair.public):
        before = kept.read_bytes()
        with pytest.raises(PublishError, match="never overwritten"):
            publishing.keygen(tmp_path / "keys/v1.2")
        assert kept.read_bytes() == before
        kept.unlink()
    assert list((tmp_path / "keys").iterdir()) == []


def test_a_key_is_added_over_the_air(site):
    site.publish(1)
    site.update()
    site.set_keys(site.pair, allow=site.next.public)
    release = site.publish(2, key=site.next.private, trust=site.pair.public)
    assert site.update().release == release


def test_a_retired_key_is_refused_and_its_releases_stay(site):
    site.set_keys(site.pair)
    first, second = site.publish(1), site.publish(2, channel="beta")
    with pytest.raises(UnverifiedError, match="--retire"):
        site.set_keys(site.next)
    assert site.update().release == first
    change = site.set_keys(site.next, retire=site.pair.public)
    assert (len(change.revoked), change.signed_again) == (1, ("model/beta", "model/stable"))
    assert (site.update("new").release, site.roles("beta")) == (first, {second: "stable"})
    with pytest.raises(UnverifiedError, match="not on the store's key list"):
        site.publish(3, trust=site.next.public)
    site.forge(sequence=50)
    with pytest.raises(UntrustedKeyError):
        site.update()


def test_recovery_from_a_stolen_key_and_its_huge_sequence(site):
    site.set_keys(site.pair)
    thiefs = site.publish(666)
    site.forge(sequence=MAX_SEQUENCE)
    assert site.update().release == thiefs
    stolen_record = site.record.read_bytes()
    Path(site.store, "keys.json").write_bytes(b"junk")
    site.record.with_name("beta.json").write_bytes(b"junk")
    with pytest.raises(PublishError, match="sequence"):
        site.set_keys(site.pair, discard=True)

    assert site.set_keys(site.next, discard=True).emptied == ("model/beta", "model/stable")
    with pytest.raises(MissingError, match="no release"):
        site.update("new")
    good = site.publish(1, key=site.next.private)
    assert site.roles() == {good: "stable"}
    assert site.update().release == good
    site.record.write_bytes(stolen_record)
    with pytest.raises(UntrustedKeyError):
        site.update()


def test_a_device_does_not_roll_back_to_a_thiefs_release(site):
    site.set_keys(site.pair)
    site.publish(666)
    site.update()
    site.set_keys(site.next, discard=True)
    good = site.publish(1, key=site.next.private)
    site.update()
    with pytest.raises(NotInstalledError, match="withdrawn"):
        site.device().rollback("model")
    site.publish(2, key=site.next.private)
    site.set_keys(site.next)
    site.update()
    assert site.device().rollback("model").release == good


def test_recovery_from_a_bucket_restored_from_backup(site, monkeypatch):
    clock = iter([1000, 2000, 3000])
    monkeypatch.setattr(keys, "time", SimpleNamespace(time=lambda: next(clock)))
    site.set_keys(site.pair)
    restored = site.publish(1)
    backup = shutil.copytree(site.store, site.folder / "backup")
    site.publish(2)
    site.set_keys(site.pair)
    site.update()
    shutil.rmtree(site.store)
    backup.rename(site.store)
    with pytest.raises(ReplayError, match="slimcast keys"):
        site.update()
    site.set_keys(site.pair)
    assert site.update().release == restored


def test_a_device_without_the_root_goes_on_with_its_own_key(site):
    site.publish(1)
    Site.update(site)
    site.set_keys(site.pair)
    assert site.publish(2) == Site.update(site).release


def test_the_root_key_stays_off_the_list_and_another_root_is_noticed(site):
    with pytest.raises(PublishError, match="root key"):
        site.set_keys(site.root)
    site.set_keys(site.pair)
    with pytest.raises(UnverifiedError, match="this root key"):
        publishing.set_keys(site.store, root=site.next.private, key=site.pair.private)


def test_a_key_is_not_revoked_in_a_mistyped_store(site):
    with pytest.raises(SlimcastError):
        site.set_keys(site.next, discard=True)
    assert not Path(site.store).exists()
    Path(site.store).mkdir()
    with pytest.raises(MissingError, match="no key to revoke"):
        site.set_keys(site.next, retire=site.pair.public)
    theirs = Path(site.store, "keys.json")
    theirs.write_text('{"api": 1}')
    with pytest.raises(MissingError, match="no key to revoke"):
        site.set_keys(site.next, discard=True)
    assert theirs.read_text() == '{"api": 1}'
