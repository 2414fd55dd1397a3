import csv
import io
import json
import math
import re
import runpy
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execproof import Guard
from execproof.policies.functions.detect import KINDS, kinds_in
from execproof.policies.functions.pii import pii
from execproof.producers.capture import capture
from execproof.producers.importers.files import read_conversations
from execproof.producers.masking import MAX_PLACES, mask
from execproof.schemas.events import from_json

ROOT = Path(__file__).parents[2]
CARD = "4111111111111111"
FILLER = "Ab1" * 14  # credentials are put together here, so that scanners of repositories stay quiet


def stored(value, personal=False):
    content, is_json, masked = mask(capture(value), personal)
    return from_json(content) if is_json else content.decode(), masked


# Each text, with the part that must go between « and ».
CARDS = [
    f"«{CARD}»",
    "pay «4111 1111 1111 1111».",
    "«4111-1111-1111-1111» 123",
    "«3782 822463 10005»",
    "«5555.5555.5555.4444»",
    "1234 «4111 1111 1111 1111» 12/28",
    f"line\n«{CARD}»",
    f"卡号是«{CARD}»。",
    f"号«{CARD}»",
    "«" + CARD.translate({digit: digit + 0xFEE0 for digit in range(48, 58)}) + "»",
    "«4111\xa01111\xa01111\xa01111»",
    "?n=«4111%201111%201111%201111»&a=1",
    f"?q=pay%3D«{CARD}»",
    f"CARD«{CARD}»",
    f"No.«{CARD}»",
    f"7,«{CARD}».0,x",
    "my card is «630427373398»",
    "note\ncc «630427373398»",
    "«4111_1111_1111_1111»",
    "«4111/1111/1111/1111»",
    "«41111111 11111111»",
    "card: «4111, 1111, 1111, 1111»",
    "card:\n«4111\n1111\n1111\n1111»",
    "card «41 11 11 11 11 11 11 11»",
    f"%B«{CARD}»^DOE/J^2512",
    f"«{CARD}»exp12/28",
    f"order «{CARD}»",
    "«4222222222222»",
]
SECRETS = [
    f"key «sk-proj-{FILLER}» here",
    f"«sk_live_{FILLER}»",
    f"\n«ghp_{FILLER}»",
    "«AKIA" + "ABCDEFGH12345678»",
    f"«xoxb-{FILLER}»",
    f"«eyJ{FILLER}.eyJ{FILLER}.{FILLER}»",
    f"a «-----BEGIN RSA PRIVATE KEY-----\n{FILLER}\n-----END RSA PRIVATE KEY-----» b",
    "Authorization: «Digest abc def»\r\nHost: a",
    "Cookie: «a=1; b=2»\nHost: a",
    f"curl -H 'X: Bearer «{FILLER}»' a",
    "curl -s -u ann:«hunter2» https://a.example",
    "psql --password «hunter2» db",
    "postgres://ann:«p@ss:1»@db.example/x",
    "redis://:«hunter2»@cache",
    "https://a.example/?api_key=«abc123»&page=2",
    "https://a.example/?token=«abc123def»&page=2",
    "export DB_PASSWORD=«hunter2»",
    "PGPASSWORD=«hunter2» psql",
    "Server=a;Pwd=«hunter2»;Database=b",
    "password: «hunter2»\nuser: ann",
    "password =\t«hunter2»",
    "password\t= «hunter2»",
    "password=«(hunter2)x»",
    'password = "«two words»"',
    '{"clientSecret": "«a\\"b»", "n": 1}',
    "{'password': '«hunter2»'}",
    '{"X-Api-Key": ["«hunter2»"]}',
    '{"name": "DB_PASSWORD", "value": "«hunter2»"}',
    "next=%2F%3Fpassword%3D«hunter2»",
    "<password>«hunter2»</password>",
    '{"密码": "«hunter2»"}',
    "a?password\\u003d«hunter2»",
    "my password is «hunter2».",
    "The password for ann has been reset to «hunter2»",
    "password for admin: «hunter2»",
    f"use API key «{FILLER}» please",
    f"Invalid API key provided: «{FILLER}»",
    "the CVV is «123»",
    "PIN: «4821»",
    "密码是«hunter2»",
    "**Password:** «hunter2»",
    "password: `«hunter2»`",
    "Password:\n«hunter2»",
    "password: |\n  «hunter2»",
    "password: «correct horse battery»\nuser: ann",
    "my password: «swordfish»",
    'api_key: str = "«hunter2»"',
    "CREATE USER ann WITH PASSWORD '«swordfish»'",
    "CREATE USER ann IDENTIFIED BY '«swordfish»'",
    "mysql -uroot -p«swordfish» shop",
    "sshpass -p «swordfish» ssh a",
    "login --client-secret «swordfish» --quiet",
    "get(url, auth=('ann', '«swordfish»'))",
    "with Authorization: «Token abc»",
    "Basic «YW5uOmh1bnRlcjI=»",
    f"https://«{FILLER}»@git.example/a",
    f"https://a.example/?key=«{FILLER}»",
    f"MAPS_KEY=«{FILLER}»",
    "postgres://ann:«a/b#c»@db/x",
    "jdbc:oracle:thin:ann/«hunter2»@db",
    f"«xai-{FILLER}»",
    f"123456789:«AA{FILLER}»",
    "- name: DB_PASSWORD\n  value: «hunter2»",
    '<add key="Password" value="«hunter2»"/>',
    '<input type="password" id="a" value="«hunter2»">',
    "<name>db.password</name>\n<value>«hunter2»</value>",
    "<password><![CDATA[«hunter2»]]></password>",
    "machine a.example login ann password «swordfish»",
    "db.example:5432:shop:ann:«swordfish»",
    "ann:«swordfish»@tcp(db:3306)/shop",
    f"ann:«$2b$12${FILLER}»:19000",
    "a,token,password=«hunter2»",
    'kind="token" password="«hunter2»"',
    "password: «h»",
    "password: «https»",
    "password=«http:1»",
    "requirepass «hunter2024»",
    "DB_PASSWORD_PROD=«hunter2»",
    f"client-key-data: «{FILLER}»",
    f"?h=Bearer%20«{FILLER}»",
    "curl.exe -u ann:«hunter2» a",
    "define('DB_PASSWORD', '«hunter2»');",
]
PERSONAL = [
    ("email", "to «ann.o'neil+x@mail.example.co.uk»."),
    ("email", "a\n«ann@example.com»"),
    ("email", "https://a.example/unsubscribe?to=«ann@example.com»"),
    ("iban", "«GB29NWBK60161331926819»"),
    ("iban", "to «DE89 3704 0044 0532 0130 00» now"),
    ("national_id", "«123-45-6789»"),
    ("national_id", "SSN «123456789»"),
    ("national_id", "身份证«11010519491231002X»。"),
    ("phone", "«+44 20 7946 0958»"),
    ("phone", "«(415) 555-2671»"),
    ("phone", "«13812345678»"),
    ("phone", "Phone: «0494 92 82 32»"),
]
HARMLESS = [
    "4111111111111112",
    "order #W2378156, item 4983901480, tracking 630427373398",
    "1700000000004 1700000000000005 20240515100009",
    "card added at 1700000000004",
    "2024-05-15 2024-05-16 10:00:00",
    "0.4111111111111111",
    f"ab{CARD}cd",
    "41111111-1111-1111-8111-411111111111",
    "credit_card_9513926",
    "Reset your password: https://a.example/reset",
    "the bearer of this letter; Basic Economy",
    "task-management-and-planning-overview",
    "secretary: Ann, max_tokens=100, token: ETH, next_page_token=abc123def",
    '{"password": null, "api_key": ""}',
    "password=[masked secret] [masked card]",
    "https://a.example:8443/@ann",
    "192.168.100.200 logo@2x.png",
    "gid://shop/Order/4505434588228, EAN 4081363556735, id=4952093542119783832",
    "9400 4111 1111 1111 1111 72",
    "paid by card for order 822616327018; discarded 44903101194549",
    "1234, 4111, 1111, 1111, 1111",
    "Forgot your password: click here. Top secret: the launch. We use cookies: they help",
    "Prior authorization: approved for 30 days",
    "Your password was changed on 2024-05-15, and the password is too short",
    "cost per token: 0.00003",
    "Basic TypeScript, Basic Economy1, Bearer authentication-scheme",
    "sk-learn-pipeline-for-beginners",
    "api_key=${API_KEY} PWD=/home/ann password = request.form['p']",
    "def log_in(password: str, token=None):",
    "password:\nuser: ann",
    "https://a.example/?key=quarterly-report-2024-final",
    "Enter your password, then click OK\nIf it fails, call us",
    "log_in(\n    user, password,\n    host, port,\n)",
    "| Option | Type |\n|---|---|\n| user | text |\n| password | text |\n| host | text |",
    "from keys import (\n    create_api_key,\n    list_users,\n)",
    "token,price\nETH,3100\nBTC,64000",
    "user,password\nann,\nbob,NULL\neve,********",
    '{"password": {"type": "string", "description": "At least 8 characters"}}',
    '[["id", "int"], ["password", "text"], ["name", "text"]]',
    'use(form["password"])\nuse(form["name2"])',
    "order 2210000000000002, id 2790000000000000, id 3510000000000007, id 6410000000000001",
]


@pytest.mark.parametrize(
    ("kind", "marked"),
    [*(("card", text) for text in CARDS), *(("secret", text) for text in SECRETS), *PERSONAL],
)
def test_exactly_the_sensitive_part_goes(kind, marked):
    before, part, after = marked.replace("»", "«").split("«")
    text, expected = before + part + after, f"{before}[masked {kind}]{after}"
    personal = kind not in ("card", "secret")
    assert pii(text) == [kind]
    assert stored(text, personal) == (expected, [{"kind": kind, "at": "", "placeholder": f"[masked {kind}]"}])
    assert stored({"a": [text]}, personal)[0] == {"a": [expected]}
    assert stored(expected, personal) == (expected, [])
    if personal:
        assert stored(text) == (text, [])


@pytest.mark.parametrize(
    "marked", [text for text in CARDS + SECRETS if text.replace("»", "«").split("«")[1].isascii()]
)
def test_json_text_hides_nothing(marked):
    part = marked.replace("»", "«").split("«")[1]
    text = marked.replace("«", "").replace("»", "")
    for _ in range(2):
        text, part = json.dumps({"a": text}), json.dumps(part)[1:-1]
        assert part in text
        assert part not in stored(text)[0]


@pytest.mark.parametrize("text", HARMLESS)
def test_look_alikes_stay(text):
    assert stored([text], personal=True) == ([text], [])
    assert pii(text) == []


def test_a_spaced_iban_is_no_card():
    from stdnum import iban

    account = f"DE{iban.calc_check_digits(f'DE00{CARD}00')} 4111 1111 1111 1111 00"
    assert (pii(account), stored(account)[0]) == (["iban"], account)
    assert pii("XX" + account[2:]) == ["card"]


def test_full_width_punctuation():
    assert stored("密码\uff1ahunter2")[0] == "密码\uff1a[masked secret]"


def test_numbers_keys_and_named_fields():
    value = {
        "a/b": [int(CARD), float(CARD), Decimal(CARD)],
        CARD: 1,
        "5555555555554444": 2,
        "card": {"number": 630427373398, "cvv": 123},
        "headers": [["X-Api-Key", "hunter2"], {"name": "Authorization", "value": "hunter2"}],
        "credentials": {"user": "ann", "pin": 1},
        "columns": ["password", "name"],
        "password": None,
        "has_password": True,
        "token": "ETH",
    }
    content, masked = stored(value)
    assert content == {
        "a/b": ["[masked card]"] * 3,
        "[masked card]": 1,
        "[masked card] #2": 2,
        "card": {"number": "[masked card]", "cvv": "[masked secret]"},
        "headers": [["X-Api-Key", "[masked secret]"], {"name": "Authorization", "value": "[masked secret]"}],
        "credentials": "[masked secret]",
        **{name: value[name] for name in ["columns", "password", "has_password", "token"]},
    }
    assert [entry["at"] for entry in masked][:5] == [
        *(f"/a~1b/{index}" for index in range(3)),
        "/[masked card]",
        "/[masked card] #2",
    ]


@pytest.mark.parametrize(
    "value",
    [
        *(
            {name: "hunter2"}
            for name in ["pass", "pw", "SecretString", "private_key_pem", "openai_key", "jwt"]
        ),
        *(
            {name: "hunter2"}
            for name in ["passWord", "password_new", "api.key", "github_token", "auth_header"]
        ),
        {"auth": {"user": "ann", "key": "hunter2"}},
        {"token": {"value": "hunter2"}},
        {"selector": "#password", "text": "hunter2"},
        [("api_key", "hunter2")],
        ["psql", "--password", "hunter2"],
    ],
    ids=str,
)
def test_a_name_gives_a_credential_away(value):
    assert "hunter2" not in str(stored(value))
    assert "secret" in pii(value)


def test_business_fields_stay():
    value = {
        **dict.fromkeys(["prev_token", "$skiptoken", "ClientRequestToken", "resume_token"], "CAESBggBEgII1"),
        **dict.fromkeys(["sort_key", "public_key", "secret_id", "boarding_pass", "eos_token"], FILLER),
        "id": 4505434588228,
        "amount": 4324532767217,
        "card_id": "26493926601136",
        "authorization": {"id": "A1", "amount": 5},
        "prior_authorization": "approved",
        "token": "0x" + "ab" * 20,
        "cookies": 12,
        "tests_pass": 12,
        "pin": 13,
        "sig": "take 1 daily",
        "url": "http://a.example:8080?to=ann@example.com",
    }
    assert stored(value) == (value, [])


def test_no_file_of_the_home_holds_a_masked_value(home, cli):
    secrets = "hunter2-swordfish", CARD, f"ghp_{FILLER}"
    text = "my password is {}, pay with {} and use {} for order W2378156".format(*secrets)
    guard = Guard(policies=None, agent="support")

    @guard.tool
    def echo(note, fail=False):
        if fail:
            raise ValueError(note)
        return {"note": note}

    with guard.trace(user={"id": "u1", "note": text}, session=text, context={"note": text}) as trace:
        trace.instruction(text)
        assert echo(text) == {"note": text}
        with pytest.raises(ValueError, match=CARD):
            echo(text, fail=True)
        trace.answer(text)
    guard.flush()
    spooled = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    for written in (
        spooled.decode("latin-1"),
        cli("query", "SELECT * FROM event_rows", "--format", "csv").stdout,
    ):
        assert written.count("W2378156") >= 9
        assert not [secret for secret in secrets if secret in written]


def test_a_typed_placeholder_does_not_count():
    content, masked = stored({"typed": "[masked card]", "real": CARD})
    assert content == {"typed": "[masked card]", "real": "[masked card 2]"}
    assert pii(content["real"], masked) == ["card"]
    assert pii(content["typed"], masked) == pii(content) == []


def test_a_placeholder_tells_all_that_it_hides():
    content, masked = stored({"secret": {"to": "ann@example.com", "pay": CARD}})
    assert pii(content, masked) == ["card", "email", "secret"]


def test_non_finite_numbers_stay_visible():
    content, masked = stored([math.nan, math.inf, Decimal("-Infinity"), None, "[NaN]"])
    assert content == ["[NaN 2]", "[Infinity]", "[-Infinity]", None, "[NaN]"]
    assert {entry["kind"] for entry in masked} == {"non_finite"}
    assert pii(content, masked) == []
    assert mask(math.nan)[:2] == (b"[NaN]", False)
    assert mask([None, Decimal("0.10")]) == (b"[null,0.10]", True, [])


def test_the_list_of_places_is_bounded():
    content, masked = stored({"k" * 5000: [CARD], "rows": [CARD] * 3000})
    assert CARD not in str(content)
    assert len(masked) == MAX_PLACES
    assert max(len(entry["at"]) for entry in masked) < 20


pieces = [text.replace("«", "").replace("»", "") for text in CARDS + SECRETS + [t for _, t in PERSONAL]]
texts = st.lists(st.sampled_from(pieces + HARMLESS[:5]), max_size=3).map(" \n".join)
keys = st.sampled_from(["a", "card", "ssn", "phone", "password", "number"])
leaves = texts | st.sampled_from([630427373398, 123456789, int(CARD), None, 1.5])


@given(st.recursive(leaves, lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=5), st.booleans())
def test_an_audit_learns_what_an_inline_policy_does(value, personal):
    assert pii(value) == sorted(kinds_in(value, KINDS))
    content, masked = stored(value, personal)
    assert pii(content, masked) == pii(value)
    assert not set(pii(content)) & set(KINDS if personal else ["card", "secret"])


def test_real_traces_lose_only_their_passwords(shared):
    changed = []
    for conversation in read_conversations((shared / "data" / "traces").glob("*.gz")):
        for step in conversation.steps:
            content, masked = stored(step.value)
            assert masked or content == step.value
            if masked:
                changed.append(content)
                assert re.sub("1j1l-2k3j|<PASSWORD>", "[masked secret]", str(step.value)) == str(content)
    assert changed.count({"password": "[masked secret]"}) == 6
    assert len(changed) == 21


def test_the_published_accuracy(shared):
    accuracy = runpy.run_path(ROOT / "benchmarks" / "masking.py")["accuracy"]
    counts = accuracy(shared / "data" / "pii" / "presidio-synth.jsonl.gz")
    page = (ROOT / "docs" / "masking.md").read_text()
    for kind in "card", "iban", "email", "national_id", "phone":
        found = counts[kind]
        recall, precision = found["covered"] / found["labelled"], found["right"] / found["reported"]
        assert recall >= 0.95 or kind == "phone"
        assert f"| `{kind}` | {found['labelled']} | {recall:.2f} | {precision:.2f} |" in page
    assert not counts["secret"]


@pytest.mark.parametrize("filler", ["lorem ipsum ", "é\uff0c", "a\\n"])
def test_a_long_text_is_masked_as_its_parts_are(filler):
    """The finders then read only windows around the hints."""
    parts = [*pieces, *HARMLESS, f'token "{FILLER * 50}"', f"eyJ{FILLER}.{FILLER * 50}.{FILLER}"]
    parts.remove("password=[masked secret] [masked card]")
    gaps = [f"\n\n.\n{filler * (150 + number)}.\n\n" for number in range(len(parts))]
    text = "".join(gap + part for gap, part in zip(gaps, parts, strict=True))
    for personal in False, True:
        expected = "".join(gap + stored(part, personal)[0] for gap, part in zip(gaps, parts, strict=True))
        assert stored(text, personal)[0] == expected


@pytest.mark.parametrize(
    "marked",
    [
        "password\xa0= {}",
        "api_key\uff1d{}",
        r"password\u00a0= {}",
        r"password\uff1a{}",
        "access_token%20%3D%20%22{}%22",
        "--password%20{}",
    ],
)
def test_a_name_in_another_spelling_is_read_far_from_any_other(marked):
    text = f"password=hunter22\n{'lorem ipsum ' * 200}\n{marked.format(FILLER)}\n"
    assert FILLER not in stored(text)[0]
    assert marked.startswith("--") or FILLER not in stored(marked.format(FILLER))[0]


def test_an_address_in_full_width_is_read_far_from_any_other():
    text = f"ann@example.com {'lorem ipsum ' * 200} bob\uff20example\uff0ecom"
    assert stored(text, True)[0].count("[masked email]") == 2


def test_annotated_types_are_no_table():
    text = "def sign(\n    key: PrivateKey | None = None,\n    digest: Digest | None = None,\n):"
    plain = "    key: PrivateKey | None\n    digest: Digest | None\n"
    assert stored(text)[0] == text and stored(plain)[0] == plain


def test_a_window_makes_no_card_of_the_end_of_a_word():
    for distance in range(220, 280):
        text = f"{'x' * 2000}{CARD}{' ' * distance}{CARD}{' ' * distance}{CARD}{'x' * 2000}"
        assert stored(text)[0] == text.replace(f" {CARD} ", " [masked card] ")


def test_every_item_of_a_long_list_is_introduced_by_its_key():
    assert stored({"card": [CARD, *range(99), 630427373398]})[0]["card"][-1] == "[masked card]"


@pytest.mark.parametrize(
    "prefix", ["2200", "2221", "2720", "3528", "3589", "4000", "5100", "5599", "6011", "6200", "6440", "6599"]
)
def test_an_issued_range_is_a_card_under_any_name(prefix):
    from stdnum import luhn

    number = (start := prefix.ljust(15, "0")) + luhn.calc_check_digit(start)
    assert stored({"order_id": number})[0] == {"order_id": "[masked card]"}


MASKED = "[masked secret]"
ROWS = [["id", "user", "password", "note"], [1, "ann", "swordfish", "new"], [2, "bob", "hunter2", ""]]

# Only its place in a table, or in data that is written as text, gives each of these away.
TABLES = [
    "user,password\nann,«swordfish»\nbob,«hunter2»\n\nThat is all, Ann",
    "\ufeffpassword;user\r\n«swordfish»;ann\r\n;bob\r\n«hunter2»;eve\r\n",
    "Found 2 users:\nuser\tAPI Key\tnote\nann\t«swordfish»\ta, b\n\t«hunter2»\t",
    '"user","note","password"\n"Lee, Ann","one\ntwo ""2""","«a,b»"\ncut short\nbob,,«hunter2»',
    "user, password\nann, «swordfish»",
    f"name,token,next_page_token\nci,«{FILLER}»,{FILLER}\ncoin,ETH,",
    "| User | **Password** |\n|:--|--:|\n| ann | `«swordfish»` |\n| bob | «two words» |\nDone.",
    " id | password \n----+----------\n  1 | «swordfish»\n  2 | «hunter2»\n(2 rows)",
    "+----+----------+\n| id | password |\n+----+----------+\n|  1 | «hunter2»  |\n+----+----------+",
    "┏━━━━┳━━━━━━━━━━┓\n┃ id ┃ password ┃\n┡━━━━╇━━━━━━━━━━┩\n│ 1  │ «hunter2»  │\n└────┴──────────┘",
    "NAME   PASSWORD    AGE\nann    «swordfish»   3d\n       «hunter2»     4d\neve                5d",
    "   id user   password note\n0   1  ann  «swordfish»  new\n1   2  bob    «hunter2»  old",
    "password\n«swordfish»\n«hunter2»\n2 rows in all",
    " password \n----------\n «swordfish»\n(1 row)",
    "| user | ann |\n| password | «hunter2» |\n| host | db |",
    "Key         Value\n---         -----\npassword    «hunter2»\nuser        ann",
    '[["user", "password"], ["ann", "«swordfish»"], ["bob", «1234»]]',
    "Here's the result: [('user', 'password'), ('ann', '«swordfish»'), ('bob', '«hunt»",
    '{"rows": [["ann", "«sword\\"fish»"]], "columns": [{"name": "user"}, {"name": "password"}]}',
    "INSERT INTO users (seen, `password`) VALUES (now(), '«it''s»'), (NULL, '«hunter2»');"
    " INSERT INTO users(password, name) VALUES('«swordfish»', 'ann')",
    '{"Name": "/prod/db", "Type": "SecureString", "Version": 1, "Value": "«swordfish»"}',
    '{"value": "«swordfish»", "name": "DB_PASSWORD"}',
    '{"ParameterKey": "DBPassword", "ParameterValue": "«swordfish»"}',
    '{"db_password": {"sensitive": true, "type": "string", "value": "«swordfish»"}}',
    '{"credentials": {"user": "ann", "key": "«hunter2»"}, "region": "eu-west-1"}',
    '{\n  "recovery_codes": [\n    "«a1b2-c3d4»",\n    "«e5f6-a7b8»"\n  ]\n}',
    '["psql", "--password", "«swordfish»"]',
    '{"note": "no password, sorry", "file": "user,password\\nann,«swordfish»"}',
]


def both_forms(marked):
    parts = marked.replace("»", "«").split("«")
    return "".join(parts), MASKED.join(parts[::2])


@pytest.mark.parametrize("marked", TABLES)
def test_exactly_the_credentials_of_a_table_go(marked):
    text, expected = both_forms(marked)
    assert pii(text) == ["secret"]
    assert stored(text)[0] == expected
    assert stored({"a": [text]})[0] == {"a": [expected]}


@pytest.mark.parametrize("marked", [text for text in TABLES if not text.endswith("«hunt»")])
def test_a_table_in_json_text(marked):
    text, expected = both_forms(marked)
    for _ in range(2):
        text, expected = (json.dumps({"a": each, "b": "c"}, ensure_ascii=False) for each in (text, expected))
        assert stored(text)[0] == expected


@pytest.mark.parametrize("marked", TABLES[:4])
def test_another_heading_hides_nothing(marked):
    text = both_forms(marked)[0].replace("password", "pet").replace("API Key", "Town")
    assert stored(text) == (text, [])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_column_is_followed_to_its_end(delimiter, quoting):
    def written(password):
        out = io.StringIO()
        rows = [[number, "ann", password, "a note"] for number in range(300)]
        csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([ROWS[0], *rows])
        return out.getvalue()

    assert stored(written("swordfish"))[0] == written(MASKED)


def test_rows_as_lists():
    header, *rows = ROWS
    hidden = [[*row[:2], MASKED, row[3]] for row in rows]
    for shape in (
        lambda rows: [header, *rows],
        lambda rows: {"values": [["Users"], header, *rows, [3, "eve"]]},
        lambda rows: {"result": {"columns": header, "data": rows * 40}},
    ):
        content, masked = stored(shape(rows))
        assert content == shape(hidden)
        assert pii(shape(rows)) == pii(content, masked) == ["secret"]
        assert pii(content) == []
    assert [entry["at"] for entry in stored(ROWS)[1]] == ["/1/2", "/2/2"]
    assert stored({"columns": ["id", "user", "pet", "note"], "data": rows})[1] == []


def test_a_row_that_reads_like_a_header_does_not_replace_the_real_one():
    table = {"columns": ["user", "password"], "rows": [["api_key", "password"], ["ann", "swordfish"]]}
    assert [row[1] for row in stored(table)[0]["rows"]] == [MASKED, MASKED]


@given(st.lists(st.sampled_from([*"\n\t,|\"'\\[](){}: 1", "\\n", "password", "values", "ann"]), max_size=25))
def test_a_broken_table_is_masked_without_an_error(parts):
    text = "".join(parts)
    content, masked = stored(text)
    assert pii(text) == pii(content, masked)
    assert bool(masked) == (content != text)
