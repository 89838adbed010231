import hashlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.documents import DocumentError, NewerDocumentError, decode
from slimcast_codec.releases.records import BadNameError, Endorsed, KeyList, Rollout, check_name
from slimcast_codec.releases.signing import (
    BadKeyError,
    ChannelFile,
    KeyListFile,
    SignatureError,
    SigningKey,
    public_key_from_pem,
)
from slimcast_codec.releases.trust import (
    ReplayError,
    UntrustedKeyError,
    WrongChannelError,
    accept_record,
    newest_key_list,
)
from tests.support.golden import GOLDEN, KEY, KEY_LIST, NEW, OLD, OTHER, RECORD, ROOT

CHANNEL_FILE = (GOLDEN / "store/channel.json").read_bytes()
ENDORSED = Endorsed(ROOT.public, KEY_LIST)


def accept(key=KEY, endorsed=None, seen=None, **changes):
    signed = key.sign(replace(RECORD, **changes))
    return accept_record(
        signed, "model", "stable", trusted=[KEY.public], endorsed=endorsed, seen=seen
    )


def believe(data):
    file = decode(data, ChannelFile, "The record")
    endorsed = newest_key_list(file.key_list, None, [ROOT.public])
    record, _ = accept_record(
        file.record, "model", "stable", trusted=[], endorsed=endorsed, seen=None
    )
    return record, endorsed


def test_the_golden_files_are_read_and_written_byte_for_byte():
    assert believe(CHANNEL_FILE) == (RECORD, ENDORSED)
    assert msgspec.json.encode(ChannelFile(KEY.sign(RECORD), ROOT.sign(KEY_LIST))) == CHANNEL_FILE
    key_list_file = msgspec.json.encode(KeyListFile(ROOT.sign(KEY_LIST)))
    assert key_list_file == (GOLDEN / "store/keys.json").read_bytes()


def test_the_golden_record_with_withdrawn_releases():
    record = replace(RECORD, withdrawn=("8" * 64,), first_epoch=KEY_LIST.epoch)
    data = (GOLDEN / "store/channel-withdrawn.json").read_bytes()
    assert believe(data) == (record, ENDORSED)
    assert msgspec.json.encode(ChannelFile(KEY.sign(record), ROOT.sign(KEY_LIST))) == data


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(0, len(CHANNEL_FILE)), st.integers(0, 3), st.binary(max_size=3))
def test_no_edit_of_the_file_changes_what_a_device_believes(start, length, insert):
    try:
        believed = believe(CHANNEL_FILE[:start] + insert + CHANNEL_FILE[start + length :])
    except SlimcastError:
        return
    assert believed == (RECORD, ENDORSED)


def test_an_altered_record_is_named_as_such():
    with pytest.raises(SignatureError, match="altered"):
        believe(CHANNEL_FILE.replace(b'"sequence":7', b'"sequence":8'))


def test_a_wrong_key():
    with pytest.raises(UntrustedKeyError, match=OTHER.public[:12]):
        accept(OTHER)


@pytest.mark.parametrize("change", [{"name": "Model"}, {"channel": "beta"}])
def test_a_record_for_another_name_or_channel(change):
    with pytest.raises(WrongChannelError):
        accept(**change)


def test_only_the_same_record_or_a_later_one_follows():
    _, seen = accept()
    assert accept(seen=seen)[1] == seen
    assert accept(seen=seen, sequence=8)[1].sequence == 8
    for stale in ({"sequence": 6}, {"stable": NEW}, {"sequence": 6, "epoch": 2**40}):
        with pytest.raises(ReplayError):
            accept(seen=seen, **stale)


def test_a_key_list_adds_and_revokes():
    endorsed = Endorsed(ROOT.public, KeyList(KEY_LIST.epoch, (OTHER.public,)))
    assert accept(OTHER, endorsed)[0] == RECORD
    with pytest.raises(UntrustedKeyError, match="not on the key list"):
        accept(KEY, endorsed)


def test_a_new_list_forgets_a_huge_sequence_and_still_refuses_earlier_records():
    _, seen = accept(endorsed=ENDORSED, sequence=2**63 - 1)
    newer = Endorsed(ROOT.public, replace(KEY_LIST, epoch=KEY_LIST.epoch + 1))
    assert accept(endorsed=newer, seen=seen, epoch=KEY_LIST.epoch + 1, sequence=1)[1].sequence == 1
    for epoch in (KEY_LIST.epoch, KEY_LIST.epoch + 2):
        with pytest.raises(ReplayError):
            accept(endorsed=newer, seen=seen, epoch=epoch)


def test_a_release_key_cannot_sign_a_list():
    with pytest.raises(UntrustedKeyError, match="root"):
        newest_key_list(KEY.sign(KeyList(2**40, (KEY.public,))), ENDORSED, [ROOT.public])


@pytest.mark.parametrize("roots", [[ROOT.public], []])
@pytest.mark.parametrize("offered", [None, ROOT.sign(KeyList(1, (OTHER.public,)))])
def test_a_list_outlives_an_older_one_its_removal_and_a_forgotten_option(offered, roots):
    assert newest_key_list(offered, ENDORSED, roots) == ENDORSED


def test_lists_count_only_under_the_devices_own_root():
    assert newest_key_list(ROOT.sign(KEY_LIST), None, []) is None
    assert newest_key_list(None, ENDORSED, [OTHER.public]) is None


def test_a_signature_on_a_record_is_none_on_a_list():
    with pytest.raises(SignatureError):
        ROOT.sign(RECORD).open(KeyList, "The list")


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(NewerDocumentError, match="upgrade"):
        believe(b'{"format": 2, "record": "in some other shape"}')


@pytest.mark.parametrize(("moved", "other"), [(RECORD, KEY_LIST), (KEY_LIST, RECORD)])
def test_each_kind_of_signed_document_counts_its_own_formats(monkeypatch, moved, other):
    def reopen(document, version):
        return KEY.sign(replace(document, format=version)).open(type(document), "It").format

    monkeypatch.setattr(type(moved), "NEWEST_FORMAT", 2)
    assert (reopen(moved, 1), reopen(moved, 2)) == (1, 2)
    assert believe(CHANNEL_FILE) == (RECORD, ENDORSED)
    for document, version in ((moved, 3), (other, 2)):
        with pytest.raises(NewerDocumentError, match=f"format {version}"):
            reopen(document, version)


@pytest.mark.parametrize("data", [b"", b"[]", b'{"x":' + b"[" * 60_000, b'{"record":"\xff"}'])
def test_junk_is_a_named_error(data):
    with pytest.raises(DocumentError):
        believe(data)


def test_a_signed_hash_cannot_be_a_path():
    with pytest.raises(DocumentError):
        decode(msgspec.json.encode(OLD).replace(b"a" * 64, b"../x"), type(OLD), "The release")


def test_a_rollout_takes_its_share_and_keeps_its_devices_when_widened():
    def members(percent, salt="salt"):
        return {n for n in range(10_000) if Rollout(NEW, percent, salt).includes(f"jetson-{n}")}

    assert 900 < len(members(10)) < 1100
    assert members(0.5) < members(10) < members(50)
    assert len(members(10) & members(10, "another")) < 200


def test_the_choice_of_devices_is_the_documented_one():
    for device in map(str, range(100)):
        digest = hashlib.sha256(f"0123456789abcdef:{device}".encode()).digest()
        assert RECORD.release_for(device) == (NEW if digest[0] < 64 else OLD)
    assert RECORD.release_for(None) == OLD


@pytest.mark.parametrize("name", ["", "..", ".x", "a/b", "a b", "a\n", "é", "a%2f", "x" * 65])
def test_names_that_could_leave_their_place(name):
    with pytest.raises(BadNameError):
        check_name(name, "channel")


def test_keys_survive_an_editor_and_are_not_taken_for_each_other():
    saved = b"\xef\xbb\xbf" + KEY.public_pem().replace(b"\n", b"\r\n")
    assert public_key_from_pem(saved, "k.pub") == KEY.public
    assert SigningKey.from_pem(KEY.private_pem(), "k.key").public == KEY.public
    with pytest.raises(BadKeyError, match=r"\.pub file"):
        public_key_from_pem(KEY.private_pem(), "k.key")
    with pytest.raises(BadKeyError, match=r"\.key file"):
        SigningKey.from_pem(KEY.public_pem(), "k.pub")
