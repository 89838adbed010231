"""A store in an S3 bucket, reached with the usual AWS settings."""

from __future__ import annotations

import base64
import hashlib
import io
import re
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO, ContextManager, Dict, Iterator, Mapping, Optional

import boto3
import urllib3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError
from botocore.session import get_session

from slimcast_client.errors import AccessError, LinkError, NoStoreError, SettingError, StoreError
from slimcast_client.stores.base import Body, Link, Version
from slimcast_client.stores.replies import (
    Reply,
    clock_error,
    connection_error,
    link_error,
    open_blob,
    status_error,
)
from slimcast_client.stores.tls import Tls
from slimcast_codec.files import READ_BYTES
from slimcast_codec.redaction import redacted

CONNECTIONS = 16
NEVER_CACHE = "no-cache"  # a CDN asks the bucket before each reuse

_BUCKET = re.compile(r"[A-Za-z0-9._-]{1,255}")
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
# What botocore lets through when a number in a reply does not parse.
_GARBLED_HEADER = (ValueError, OverflowError, RuntimeError, ResponseParserError)


class S3Store:
    attempts = 1  # a device retries by itself, because only it knows how much has arrived

    def __init__(self, address: str, link: Link) -> None:
        self._bucket, _, prefix = address.partition("://")[2].partition("/")
        if not _BUCKET.fullmatch(self._bucket):
            raise SettingError(
                "The store's address is not s3://bucket/prefix; credentials and the endpoint "
                "belong in the usual AWS settings."
            )
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        tls = Tls.of(link)
        config = Config(
            client_cert=(tls.cert, tls.key) if tls.key else tls.cert,
            connect_timeout=link.stall,
            read_timeout=link.stall,
            retries={"mode": "standard", "total_max_attempts": self.attempts},
            max_pool_connections=CONNECTIONS,
            # Several S3-compatible stores reject the checksums that boto3 sends by default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            with self._explaining(""):
                self._client = _session().client("s3", config=config, verify=tls.ca)
        except ValueError:
            raise SettingError("The S3 endpoint is not a URL; check AWS_ENDPOINT_URL.") from None

    def __str__(self) -> str:
        return redacted(f"s3://{self._bucket}/{self._prefix}".rstrip("/"))

    def read(self, key: str, limit: int, known: Optional[Version] = None) -> Version:
        with self._get(key, {"IfNoneMatch": known.tag} if known and known.tag else {}) as reply:
            if known and reply.status == 304:
                return known
            return Version(reply.small_file(limit), reply.headers.get("etag"))

    def open(self, key: str, start: int, size: int) -> ContextManager[Body]:
        return open_blob(partial(self._get, key), start, size)

    def write(self, key: str, data: bytes) -> None:
        with self._explaining(key):
            self._put_small(key, data)

    def _object(self, key: str) -> Dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _put_small(self, key: str, data: bytes, **condition: str) -> None:
        self._put(
            key,
            io.BytesIO(data),
            ContentType="application/json",
            CacheControl=NEVER_CACHE,
            **condition,
        )

    def _put(self, key: str, body: BinaryIO, **options: str) -> None:
        """Upload with Content-MD5, which every store takes and Object Lock requires."""
        digest = hashlib.new("md5", usedforsecurity=False)
        while chunk := body.read(READ_BYTES):
            digest.update(chunk)
        body.seek(0)
        checksum = base64.b64encode(digest.digest()).decode()
        self._client.put_object(**self._object(key), Body=body, ContentMD5=checksum, **options)

    @contextmanager
    def _get(self, key: str, options: Mapping[str, str]) -> Iterator[Reply]:
        where = f"{self}/{key}"
        with self._explaining(key, ranged="Range" in options):
            try:
                response = self._client.get_object(**self._object(key), **options)
            except exceptions.ClientError as error:
                if "IfNoneMatch" not in options or status_of(error) != 304:
                    raise
                response = {**error.response, "Body": io.BytesIO()}
            except _GARBLED_HEADER:
                raise link_error(where, "the reply's headers were damaged") from None
            about = response["ResponseMetadata"]
            with closing(response["Body"]) as body:
                yield Reply(where, about["HTTPStatusCode"], about["HTTPHeaders"], body.read)

    @contextmanager
    def _explaining(self, key: str, *, ranged: bool = False) -> Iterator[None]:
        """Turn boto3's errors into ones that name the cause and the next step."""
        where = f"{self}/{key}"
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error, where, ranged) from None
        except _BROKEN_CONNECTION as error:
            cause = getattr(error, "kwargs", {}).get("error", error)
            at_proxy = isinstance(error, exceptions.ProxyConnectionError)
            raise connection_error(cause, where, at_proxy=at_proxy) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise AccessError(
                f"No AWS credentials were found for {self}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE."
            ) from None
        except exceptions.CredentialRetrievalError:  # its text may quote the program's output
            raise AccessError(
                f"No AWS credentials could be fetched for {self}; check the network, and run any "
                "credential_process by hand to see why."
            ) from None
        except exceptions.BotoCoreError as error:
            raise SettingError(
                f"The AWS settings for {self} cannot be used ({type(error).__name__}); check the "
                "AWS_ variables and the files in ~/.aws."
            ) from None

    def _refusal(self, error: Any, where: str, ranged: bool) -> StoreError:
        code = error.response.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            return NoStoreError(
                f"The bucket {self._bucket} does not exist; create it, or check its name and "
                "AWS_ENDPOINT_URL."
            )
        if code == "RequestTimeTooSkewed":
            return clock_error(f"{self} refuses requests whose time is far from its own")
        if code in _BAD_CREDENTIALS:
            return AccessError(
                f"{self} rejected the AWS credentials ({code}); check or renew them."
            )
        if code == "RequestTimeout":
            return LinkError(f"{where} timed out; check the network and try again.")
        if code == "BadDigest":
            return link_error(where, "the upload was damaged on its way")
        if code == "AccessDenied":  # a 403 without it comes from something in front of S3
            return AccessError(
                f"Access to {where} was denied; check the credentials and their policy, and the "
                "name and channel, since S3 also denies a file that does not exist."
            )
        return status_error(status_of(error), where, ranged=ranged)


def _session() -> Any:
    """Return a session that leaves dates as text. Parsing them is two thirds of a listing's CPU."""
    session = get_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    return boto3.Session(botocore_session=session)


def status_of(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
