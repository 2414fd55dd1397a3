"""Bundles, as an outsider receives them."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from shop_site import run

from execproof.anchoring.bundle import sign_document
from execproof.anchoring.trust import Trust
from execproof.audit.erasure import erase_user
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.keys import KnownKey, SigningKey

REMOVED = object()
HOSTILE = "<script>alert(1)</script> \x1b[2J \u202eé \U0001f600 \x00"


@pytest.fixture(scope="module")
def shop(lasting_site):
    site = lasting_site
    site.add_authority()
    site.erased, site.target = site.converse("bob"), site.converse(text=HOSTILE)
    site.export(site.target)
    erase_user(site.store, "bob")
    site.bundle = site.export(site.target)
    run("trust", "--out", "trust.json")
    return site


def paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from paths(item, (*path, key))


def changed(document, path, value):
    document = inner = copy.deepcopy(document)
    for key in path[:-1]:
        inner = inner[key]
    if value is REMOVED:
        del inner[path[-1]]
    else:
        inner[path[-1]] = value
    return document


def variations(value):
    if isinstance(value, bool):
        return [not value, int(value)]
    if isinstance(value, int):
        return [value + 1, float(value), str(value)]
    if isinstance(value, str):
        middle = len(value) // 2
        other = "1" if value[middle : middle + 1] != "1" else "2"
        return {value[:middle] + other + value[middle + 1 :], value + " ", value.upper(), ""} - {value}
    return [[*value, *value[-1:]] if value else ["x"]] if isinstance(value, list) else [{"x": 1}]


@pytest.mark.parametrize("kind", ["trace", "erased", "period", "chosen"])
def test_changing_or_removing_any_single_value_fails(shop, kind):
    words = {
        "trace": [shop.target],
        "erased": [shop.erased],
        "period": ["--from", "2020-01-01"],
        "chosen": [shop.target, "--events", "4"],
    }[kind]
    document, trust = json.loads(run("export", *words)), shop.trust()
    shop.check(document, trust)
    tried = 0
    for path, value in paths(document):
        if kind != "trace" and path[0] == "traces" and len(path) > 3 and path[3] != 4:
            continue  # every event is tried in the plain bundle
        for other in (REMOVED, *variations(value)):
            with pytest.raises(EvidenceError):
                shop.check(changed(document, path, other), trust)
            tried += 1
    assert tried > 200


def test_the_operators_own_signature_cannot_cover_a_change(shop):
    document, trust, key = json.loads(shop.bundle), shop.trust(), shop.keyring.log_key()
    del document["exporter"]
    assert str(shop.check(sign_document(document, key).decode()).level) == "timestamped"
    for path, value in paths(document):
        for other in () if isinstance(value, list) or path == ("format",) else variations(value):
            with pytest.raises(EvidenceError):
                shop.check(sign_document(changed(document, path, other), key).decode(), trust)
    for path, value, named in (
        (("traces", 0, "events", 6), REMOVED, "event 6: it is missing"),
        (("traces", 0, "events", 4, "findings", 0), REMOVED, "event 4: it breaks refund_limit"),
        (("traces",), document["traces"] * 2, "listed twice"),
        (("policies",), {}, "event 2: the text of the policy set"),
    ):
        with pytest.raises(EvidenceError, match=named):
            shop.check(sign_document(changed(document, path, value), key).decode(), trust)
    blank = document["traces"][0]["events"][4] | {"body": "erased", "salt": "", "content": "", "detail": ""}
    with pytest.raises(EvidenceError, match=r"event 4: .* no erasure"):
        shop.check(sign_document(changed(document, ("traces", 0, "events", 4), blank), key).decode())


def test_the_first_event_that_fails_is_named(shop):
    with pytest.raises(EvidenceError, match=f"trace {shop.target}, event 2: its content"):
        shop.check(shop.bundle.replace(":900}", ":90}").replace(":120}", ":12}"))


def test_reformatting_is_harmless_but_a_second_value_is_not(shop):
    text = json.dumps(json.loads(shop.bundle), indent=4, sort_keys=True).replace("\n", "\r\n")
    for name in ("saved.json", "saved-trust.json"):
        Path(name).write_bytes(b"\xef\xbb\xbf" + text.encode())
        text = Path("trust.json").read_text().replace("\n", "\r\n")
    assert "timestamped" in run("verify", "saved.json", "--trust", "saved-trust.json")
    with pytest.raises(EvidenceError, match="a field twice"):
        shop.check(shop.bundle.replace('"verdict": "DENY"', '"verdict": "ALLOW", "verdict": "DENY"'))


def test_only_the_trust_file_says_what_to_believe(shop):
    trust, stranger = shop.trust(), SigningKey(bytes(32)).public
    for role, named in (("log", "not signed by a trusted log key"), ("writer", "which is not trusted")):
        keys = tuple(KnownKey.of(stranger, role) if key.role == role else key for key in trust.keys)
        with pytest.raises(EvidenceError, match=named):
            shop.check(shop.bundle, msgspec.structs.replace(trust, keys=keys))
    with pytest.raises(EvidenceError, match="is of log"):
        shop.check(shop.bundle, msgspec.structs.replace(trust, origin="another"))
    assert str(shop.check(shop.bundle, msgspec.structs.replace(trust, anchors=())).level) == "signed"


def test_chosen_events_are_disclosed_and_the_rest_show_as_withheld(shop):
    run("export", shop.target, "--events", "2-3, 5", "--out", "part.json")
    text = Path("part.json").read_text()
    assert ":120}" in text
    assert not any(secret in text for secret in (":900}", "alert(1)", "session-of", '"ann'))
    assert "the bodies of events 0-1, 4, 6" in run("verify", "part.json", "--trust", "trust.json")
    for chosen in ("7", "3-1", "x", ""):
        with pytest.raises(InputError, match="event"):
            run("export", shop.target, "--events", chosen)


def test_the_report_reads_plainly_and_keeps_text_as_text(shop):
    Path("proof.json").write_text(shop.bundle)
    page = run("report", "proof.json", "--trust", "trust.json")
    for words in ("The record is intact", "<dd>900</dd>", "Stopped", "At most 500", "&lt;script&gt;"):
        assert words in page
    assert Trust.read(Path("trust.json")).fingerprint() in page
    assert not any(active in page for active in ("<script", "\x1b", "\u202e", "\x00"))
    period = run("report", "--from", "2020-01-01")
    assert all(words in period for words in (shop.target, shop.erased, "Erased under a logged erasure"))
    assert "Withheld from this copy" in run("report", shop.target, "--events", "4")
    Path("proof.json").write_text(shop.bundle.replace(":900}", ":90}"))
    with pytest.raises(EvidenceError):
        run("report", "proof.json", "--trust", "trust.json", "--out", "false.html")
    assert not Path("false.html").exists()


@pytest.mark.parametrize(
    ("content", "words", "code", "said"),
    [
        (lambda text: text, ["--require", "timestamped"], 0, "Verified"),
        (lambda text: text, ["--require", "witnessed"], 1, "witnessed is required"),
        (lambda text: text.replace(":900}", ":90}"), [], 1, "event 4"),
        (lambda text: text[:1000], [], 2, "proof.json: not JSON"),
    ],
)
def test_the_verifier_needs_no_home_and_no_server_package(shop, tmp_path, content, words, code, said):
    (tmp_path / "proof.json").write_text(content(shop.bundle))
    absent = ("chdb", "clickhouse_connect", "faust", "aiokafka", "fastapi", "web3", "boto3", "redis")
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import execproof.cli as c; c.main()"
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            program,
            "verify",
            "proof.json",
            "--trust",
            shop.folder / "trust.json",
            *words,
        ],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={"EXECPROOF_HOME": str(tmp_path / "home")},
    )
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True), done
    assert not (tmp_path / "home").exists()
