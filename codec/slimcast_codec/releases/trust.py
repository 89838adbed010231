"""Which records a device believes. Nothing here reads a file, a network or a clock."""

from __future__ import annotations

import hashlib
from typing import Collection, Iterable, Optional, Tuple

from slimcast_codec.errors import SlimcastError
from slimcast_codec.releases.records import Endorsed, KeyList, Record, Seen, short
from slimcast_codec.releases.signing import Signed


class TrustError(SlimcastError):
    """A record or a key list is well formed, and is not to be believed."""


class UntrustedKeyError(TrustError):
    """The signer was never trusted, or has been revoked."""


class WrongChannelError(TrustError):
    """The record was made for another name or channel."""


class ReplayError(TrustError):
    """The record is older than one that was accepted before."""


def newest_key_list(
    offered: Optional[Signed], known: Optional[Endorsed], roots: Collection[str]
) -> Optional[Endorsed]:
    """The key list in force once `offered` has been seen, if there is one.

    Given no `roots`, a device keeps to the root that it knows, so that forgetting an option never
    brings a revoked key back. A device that has never had a root ignores key lists.
    """
    if known and not roots:
        roots = [known.root]
    if known and known.root not in roots:
        known = None
    if offered is None or not roots:
        return known
    key_list = offered.open(KeyList, "The store's key list")
    if offered.key not in roots:
        raise UntrustedKeyError(
            f"The store's key list is signed by {short(offered.key)}, which is not this device's "
            "root key; check the store and the root key."
        )
    if known and key_list.epoch <= known.key_list.epoch:
        return known
    return Endorsed(offered.key, key_list)


def require_unrevoked(
    key: str, own: Optional[Endorsed], others: Iterable[Endorsed], roots: Collection[str]
) -> None:
    """A revocation that a device has learnt through one model counts for all its `others`."""
    for other in others:
        newer = other.root in roots
        if own:
            newer = other.root == own.root and other.key_list.epoch > own.key_list.epoch
        if newer and key not in other.key_list.keys:
            raise UntrustedKeyError(
                f"Key {short(key)} is not on the newest key list that this device has seen, for "
                "another model; check the store, or publish with a listed key."
            )


def open_record(signed: Signed, name: str, channel: str) -> Record:
    """The record, if it is unaltered and was made for this name and channel."""
    record = signed.open(Record, f"The record of {name}/{channel}")
    if (record.name, record.channel) != (name, channel):
        raise WrongChannelError(
            f"The record at {name}/{channel} was made for {record.name[:64]}/"
            f"{record.channel[:64]}; use `slimcast publish` or `promote` rather than copying it."
        )
    return record


def accept_record(
    signed: Signed,
    name: str,
    channel: str,
    *,
    trusted: Collection[str],
    endorsed: Optional[Endorsed],
    seen: Optional[Seen],
) -> Tuple[Record, Seen]:
    """The record, and what to remember of it.

    A key list takes the place of the `trusted` keys, and a new one starts the sequences afresh.
    That opens no way for old records, since each names the epoch that it was signed in.
    """
    if signed.key not in (endorsed.key_list.keys if endorsed else trusted):
        verdict = "is not on the key list" if endorsed else "this device does not trust"
        raise UntrustedKeyError(
            f"The record of {name}/{channel} is signed by key {short(signed.key)}, which "
            f"{verdict}; check the device's keys, or publish with one that it trusts."
        )
    record = open_record(signed, name, channel)
    if endorsed and record.epoch != endorsed.key_list.epoch:
        raise ReplayError(
            f"The record of {name}/{channel} was not signed under this device's key list; clear "
            "the cache of any CDN or proxy, or if the store was restored from a backup, issue a "
            "new list with `slimcast keys`."
        )
    now = Seen(record.epoch, record.sequence, hashlib.sha256(bytes(signed.signed)).hexdigest())
    afresh = seen is None or (endorsed is not None and seen.epoch != now.epoch)
    if seen and not afresh and now != seen and now.sequence <= seen.sequence:
        repair = "issue a new key list with `slimcast keys`"
        if not endorsed:
            repair += (
                " and give this device the root key, or publish until the sequence is higher "
                "than that"
            )
        raise ReplayError(
            f"The record of {name}/{channel} has sequence {now.sequence}, no newer than the "
            f"sequence {seen.sequence} that this device has accepted; clear the cache of any CDN "
            f"or proxy, or if the store was restored from a backup, {repair}."
        )
    return record, now
