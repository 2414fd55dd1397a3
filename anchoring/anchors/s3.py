"""An S3 bucket with Object Lock in compliance mode. The reply kept names the locked version."""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from hashlib import md5
from typing import TYPE_CHECKING

import msgspec

from execproof.anchoring.anchors import remote
from execproof.anchoring.anchors.base import Anchor, Attestation, Level, Log, Pin, decode_exactly
from execproof.anchoring.anchors.labels import label, read_label
from execproof.anchoring.checkpoint import Checkpoint, parse_checkpoint
from execproof.schemas.errors import EvidenceError, InputError, Unavailable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    key: str
    version: str


class S3Pin(Pin, frozen=True, tag="s3"):
    bucket: str
    prefix: str

    meaning = (
        "The operator states that this checkpoint is locked in that bucket; "
        "S3 signs nothing, so only listing the bucket proves it."
    )

    def key(self, checkpoint: Checkpoint) -> str:
        return self.prefix + label(checkpoint)

    def check(self, reply: bytes, note: str) -> Attestation:
        stored = decode_exactly(reply, _Stored, "the S3 receipt")
        if stored.key != self.key(parse_checkpoint(note)):
            raise EvidenceError("the S3 receipt names the object of another checkpoint")
        return self.attest(f"s3://{self.bucket}/{stored.key} version {remote.quoted(stored.version)}")


class S3Anchor(Anchor, frozen=True, tag="s3"):
    pin: S3Pin
    retain_days: int
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None

    level_read_back = Level.WITNESSED

    def place(self) -> str:
        return f"s3://{self.pin.bucket}/{self.pin.prefix}"

    def submit(self, note: str, log: Log) -> bytes:
        """A repeat adds a second locked version, so nothing put there earlier can stand in for ours."""
        key, body = self.pin.key(parse_checkpoint(note)), note.encode()
        with self._client() as s3:
            version = s3.put_object(
                Bucket=self.pin.bucket,
                Key=key,
                Body=body,
                ContentType="text/plain; charset=utf-8",
                ContentMD5=b64encode(md5(body, usedforsecurity=False).digest()).decode(),
                ObjectLockMode="COMPLIANCE",
                ObjectLockRetainUntilDate=datetime.now(UTC).replace(microsecond=0)
                + timedelta(self.retain_days),
            ).get("VersionId", "null")
            self._check_locked(s3, key, version)
        return msgspec.json.encode(_Stored(key, version))

    def held(self, log: Log) -> Iterator[Checkpoint]:
        """Lists versions, because a delete marker hides a locked object from a plain listing."""
        newest = None
        with self._client() as s3:
            pages = s3.get_paginator("list_object_versions")
            for page in pages.paginate(Bucket=self.pin.bucket, Prefix=f"{self.pin.prefix}{log.origin}/"):
                for version in page.get("Versions", ()):
                    if checkpoint := read_label(version["Key"].removeprefix(self.pin.prefix), log.origin):
                        newest = version
                        yield checkpoint
            if newest:
                self._check_locked(s3, newest["Key"], newest["VersionId"])

    def _check_locked(self, s3: "S3Client", key: str, version: str) -> None:
        """Some stores that speak S3 accept the lock's headers and ignore them."""
        lock = s3.get_object_retention(Bucket=self.pin.bucket, Key=key, VersionId=version).get(
            "Retention", {}
        )
        if lock.get("Mode") != "COMPLIANCE" or lock["RetainUntilDate"] <= datetime.now(UTC):
            raise Unavailable(f"s3://{self.pin.bucket}/{key} is not under a compliance lock")

    @contextmanager
    def _client(self) -> Iterator["S3Client"]:
        remote.require("s3", "boto3")
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        config = Config(
            connect_timeout=remote.TIMEOUT_SECONDS,
            read_timeout=remote.TIMEOUT_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 2},
            request_checksum_calculation="when_required",  # Content-MD5 works with every store
        )
        endpoint = remote.resolve(self.endpoint) if self.endpoint else None
        try:
            session = boto3.Session(profile_name=self.profile, region_name=self.region)
            with closing(session.client("s3", endpoint_url=endpoint, config=config)) as client:
                yield client
        except (BotoCoreError, ClientError) as error:
            raise Unavailable(f"{self.place()}: {remote.quoted(str(error))}") from None


def connect(
    name: str,
    url: str,
    retain_days: int,
    endpoint: str | None = None,
    region: str | None = None,
    profile: str | None = None,
) -> S3Anchor:
    bucket, _, folder = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise InputError(f"{url!r} is not of the form s3://BUCKET or s3://BUCKET/FOLDER")
    pin = S3Pin(name, bucket, folder.strip("/") + "/" if folder.strip("/") else "")
    anchor = S3Anchor(pin, retain_days, endpoint and remote.checked_url(endpoint), region, profile)
    with anchor._client() as s3:
        try:
            lock = s3.get_object_lock_configuration(Bucket=bucket).get("ObjectLockConfiguration", {})
        except s3.exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "ObjectLockConfigurationNotFoundError":
                raise
            lock = {}
    if lock.get("ObjectLockEnabled") != "Enabled":
        raise InputError(f"the bucket {bucket} does not have Object Lock enabled")
    return anchor
