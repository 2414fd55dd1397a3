import msgspec
import pytest

from execproof.anchoring.anchors import remote
from execproof.anchoring.anchors.ethereum import EthereumAnchor, EthereumPin
from execproof.anchoring.anchors.kinds import AnyPin
from execproof.anchoring.anchors.registry import Registry
from execproof.anchoring.anchors.rfc3161 import TimestampAnchor, TimestampPin
from execproof.schemas.errors import InputError


def authority(roots, url="http://127.0.0.1:1/key-in-path"):
    return TimestampAnchor(TimestampPin("rfc3161", roots), url)


def test_a_name_stays_with_its_pin_after_removal(home):
    registry = Registry(home)
    assert [registry.add(authority(roots)).name for roots in "aab"] == ["rfc3161", "rfc3161", "rfc3161-2"]
    registry.retire("rfc3161")
    assert [configured.name for configured in registry.active()] == ["rfc3161-2"]
    assert [pin.roots for pin in registry.pins()] == ["a", "b"]
    with pytest.raises(InputError, match="belongs to another anchor"):
        registry.add(authority("c"), "rfc3161")
    registry.add(authority("a", "http://127.0.0.1:2"), "rfc3161", 5)
    assert [(one.anchor.place(), one.pause(60)) for one in registry.active()] == [
        ("http://127.0.0.1:2", 5),
        ("http://127.0.0.1:1", 60),
    ]


def test_adding_an_account_again_keeps_its_earlier_transactions_in_view(home):
    for nonce in (3, 9):
        added = Registry(home).add(
            EthereumAnchor(EthereumPin("e", 1, "0x1", nonce), "env:URL", "env:KEY", 1, 1)
        )
    assert (added.name, added.anchor.pin.first_nonce, added.pause(60)) == ("ethereum", 3, 3600)


def test_files_are_private_and_versioned_and_pins_are_public(home):
    registry = Registry(home)
    registry.add(authority("a"))
    published = msgspec.json.encode(registry.pins())
    assert b"key-in-path" not in published
    assert msgspec.json.decode(published, type=list[AnyPin]) == registry.pins()
    file = home / "anchors/rfc3161.json"
    assert file.stat().st_mode & 0o077 == 0
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match=r"rfc3161\.json.*2.*version"):
        registry.active()


@pytest.mark.parametrize("name", ["", "../up", "Upper", "a b", "a\n", "x" * 65])
def test_unfit_names_are_refused(home, name):
    with pytest.raises(InputError, match="cannot name"):
        Registry(home).add(authority("a"), name)


@pytest.mark.parametrize(
    "url",
    ["tsa.example", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://me:hunter2@127.0.0.1"],
)
def test_unfit_urls_are_refused_without_being_repeated(url):
    with pytest.raises(InputError) as refusal:
        remote.checked_url(url)
    assert "hunter2" not in str(refusal.value)


def test_a_secret_url_is_kept_by_reference(home, tmp_path):
    (tmp_path / "url").write_bytes(b"\xef\xbb\xbfhttp://me:hunter2@127.0.0.1\r\n")
    saved = remote.checked_url("file:url")
    assert (saved, remote.resolve(saved)) == (f"file:{tmp_path / 'url'}", "http://me:hunter2@127.0.0.1")
    with pytest.raises(InputError, match="ABSENT_VARIABLE is not set"):
        remote.checked_url("env:ABSENT_VARIABLE")
