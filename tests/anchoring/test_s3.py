import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError
from services.anchor_peers import S3_ENVIRONMENT, seaweedfs

from execproof.anchoring.anchors import s3
from execproof.anchoring.anchors.base import Level
from execproof.anchoring.checkpoint import parse_checkpoint
from execproof.schemas.errors import EvidenceError, InputError, Unavailable

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in S3_ENVIRONMENT.items():
            patch.setenv(name, value)
        with seaweedfs(tmp_path_factory.mktemp("weed")) as started:
            started.client.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
            for key in "abc":  # one of a new server's first writes stalls for about 15 s
                started.client.put_object(Bucket="locked", Key=f"warm/{key}", Body=bytes(200))
                time.sleep(0.3)
            yield started


@pytest.fixture
def anchor(server):
    return s3.connect("s3", "s3://locked/team/", 2, server.url)


def test_a_checkpoint_is_locked_and_cannot_be_deleted_or_hidden(server, anchor, log):
    assert log.anchor(anchor, 2).level is Level.SIGNED
    note = log.resize(6)
    reply = anchor.submit(note, log.view)
    place = {"Bucket": "locked", "Key": json.loads(reply)["key"]}
    version = {"VersionId": json.loads(reply)["version"], **place}
    stored = server.client.get_object(**version)
    assert stored["Body"].read().decode() == note
    assert stored["ObjectLockRetainUntilDate"] > datetime.now(UTC) + timedelta(days=1.9)
    with pytest.raises(ClientError, match="AccessDenied"):
        server.client.delete_object(**version)
    assert server.client.delete_object(**place)["DeleteMarker"]

    assert log.read_back(anchor, 6)[2:] == (Level.WITNESSED, 6, 2, None)
    with pytest.raises(EvidenceError, match="another checkpoint"):
        anchor.pin.check(reply, log.resize(7))
    log.resize(6)
    log.assert_rewrites_are_caught(anchor)


def test_a_fork_is_caught_after_its_own_checkpoints_were_anchored(anchor, log):
    log.anchor(anchor, 4)
    log.resize(3)
    log.anchor(anchor, 9)
    assert "another root at size 4" in log.read_back(anchor, 9).meaning


def test_a_listing_goes_past_its_first_page(server, anchor, log, monkeypatch):
    import botocore.paginate

    for size in range(1, 6):
        log.anchor(anchor, size)
    paginate = botocore.paginate.Paginator.paginate
    monkeypatch.setattr(
        botocore.paginate.Paginator,
        "paginate",
        lambda self, **query: paginate(self, **query, PaginationConfig={"PageSize": 2}),
    )
    assert log.read_back(anchor, 5)[2:] == (Level.WITNESSED, 5, 5, None)


def test_an_unlocked_copy_does_not_count(server, anchor, log):
    note = log.resize(3)
    server.client.put_object(Bucket="locked", Key=anchor.pin.key(parse_checkpoint(note)), Body=note.encode())
    assert isinstance(log.read_back(anchor).error, Unavailable)


def test_unfit_buckets_and_credentials_are_named(server, monkeypatch):
    server.client.create_bucket(Bucket="plain")
    with pytest.raises(InputError, match="does not have Object Lock"):
        s3.connect("s3", "s3://plain", 1, server.url)
    with pytest.raises(InputError, match="s3://BUCKET"):
        s3.connect("s3", "locked", 1, server.url)
    with pytest.raises(Unavailable, match="NoSuchBucket"):
        s3.connect("s3", "s3://absent", 1, server.url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(Unavailable, match="SignatureDoesNotMatch"):
        s3.connect("s3", "s3://locked", 1, server.url)
