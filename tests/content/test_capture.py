import io
import math
import sqlite3
import sys
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from fractions import Fraction
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace
from uuid import UUID

import msgspec
import numpy
import pandas
import pydantic
import pytest
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import orm

from execproof.policies.functions.pii import pii
from execproof.policies.functions.unread import is_unread
from execproof.producers import capture as limits
from execproof.producers.capture import capture
from execproof.producers.masking import mask
from execproof.schemas.events import from_json

Colour = Enum("Colour", {"RED": (1, 0)})
Level = IntEnum("Level", {"HIGH": 3})
Mode = StrEnum("Mode", {"FAST": "fast"})
Point = namedtuple("Point", "x y")


@dataclass(slots=True)
class Line:
    amount: Decimal
    tags: tuple = ()


class Order(pydantic.BaseModel, extra="allow"):
    id: str
    url: pydantic.HttpUrl


class Pair(msgspec.Struct):
    left: int


class Refund:
    def __init__(self, **fields):
        self.__dict__.update(fields)


class Sly(str):
    def __str__(self):
        raise AssertionError("ran")


def assert_plain(value):
    assert type(value) in (dict, list, str, int, float, bool, type(None), Decimal)
    if type(value) is dict:
        assert all(type(key) is str for key in value)
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        assert_plain(item)


@pytest.mark.parametrize(
    ("value", "snapshot"),
    [
        (Decimal("19.90"), Decimal("19.90")),
        (Decimal("-Infinity"), -math.inf),
        (datetime(2026, 1, 2, 3, tzinfo=UTC), "2026-01-02T03:00:00+00:00"),
        (date(2026, 1, 2), "2026-01-02"),
        (timedelta(minutes=1), 60.0),
        (b"caf\xc3\xa9 \xff", "café \\xff"),
        (bytearray(b"a"), "a"),
        ("a\ud800", "a\\ud800"),
        ([Colour.RED, Level.HIGH, Mode.FAST, Sly("x"), True], [[1, 0], 3, "fast", "x", True]),
        ({"b", "a", 1}, ["a", "b", 1]),
        (Point(1, 2), {"x": 1, "y": 2}),
        (Line(Decimal(1), ("a",)), {"amount": Decimal(1), "tags": ["a"]}),
        (
            Order(id="1", url="https://a.example/", more=2),
            {"id": "1", "url": "https://a.example/", "more": 2},
        ),
        (pydantic.RootModel[list[int]]([1]), [1]),
        (Pair(1), {"left": 1}),
        ([OrderedDict(a=1), defaultdict(list, a=1), UserDict(a=1), SimpleNamespace(a=1)], [{"a": 1}] * 4),
        ([MappingProxyType({"a": 1}), ChainMap({"a": 1})], [{"a": 1}] * 2),
        ([deque([0]), range(1), {0: 1}.keys()], [[0]] * 3),
        ([UUID(int=1), PurePosixPath("/a"), Fraction(1, 2)], [str(UUID(int=1)), "/a", 0.5]),
        (numpy.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ([numpy.float32(0.5), numpy.int64(7), numpy.bool_(True), numpy.longdouble(2)], [0.5, 7, True, 2.0]),
        (numpy.datetime64("2026-01-02"), "2026-01-02"),
        (pandas.DataFrame({"a": [1, 2]}), [{"a": 1}, {"a": 2}]),
        (pandas.DataFrame({"u": ["x", "x"], "n": [1, 2]}).groupby("u").sum(), [{"u": "x", "n": 3}]),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), [{"a": 1, "#2 a": 2}]),
        (pandas.Series([5], name="pin"), [{"pin": 5}]),
        (pandas.Series({"a": 1}), {"a": 1}),
        (
            [pandas.NaT, pandas.NA, pandas.Index(["a"]), pandas.array([1, None])],
            [None, None, ["a"], [1, None]],
        ),
        (numpy.array([(1, "x")], dtype=[("a", "i"), ("b", "U1")]), [{"a": 1, "b": "x"}]),
        (Refund(amount=5), {"amount": 5}),
        (KeyError("k"), {"type": "KeyError", "args": ["k"]}),
        (2**100, 2**100),
        ({1: "a", "1": "b", (1, 2): "c", None: "d"}, {"1 #2": "a", "1": "b", "[1,2]": "c", "null": "d"}),
        ({Mode.FAST: 1, "é": 2}, {"fast": 1, "é": 2}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_data_is_read_whole(value, snapshot):
    unread = []
    assert capture(value, unread) == snapshot
    assert_plain(capture(value))
    assert unread == []


def test_database_rows_keep_their_column_names():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    assert capture(database.execute("select 1 as a").fetchall()) == [{"a": 1}]
    assert capture(database.execute("select 1 as a, 2 as a").fetchall()) == [{"a": 1, "#2 a": 2}]


def test_an_orm_object_is_read_without_a_query():
    class Base(orm.DeclarativeBase):
        pass

    class User(Base):
        __tablename__ = "users"
        id = orm.mapped_column(sqlalchemy.Integer, primary_key=True)
        name = orm.mapped_column(sqlalchemy.String)

    engine = sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(user := User(id=1, name="Ann"))
        session.commit()
        assert is_unread(capture(user)["name"])
        assert capture(session.query(User).all()) == [{"id": 1, "name": "Ann"}]
        assert is_unread(capture(session))
    engine.dispose()


def test_a_plain_class_that_might_be_a_client_stays_closed():
    client = type("Client", (Refund,), {"send": lambda self: None})(key="hunter2")
    assert all(map(is_unread, capture([client, Refund(_key="hunter2"), sys, lambda: None, Refund])))


def test_a_snapshot_shares_nothing_with_the_value():
    value = {"items": [{"amount": 1}]}
    snapshot = capture(value)
    value["items"][0]["amount"] = 900
    assert snapshot == {"items": [{"amount": 1}]}
    flat = {"amount": 1}
    assert capture(flat) == flat and capture(flat) is not flat


def test_no_code_of_a_live_object_runs():
    ran = []

    def trap(*args):
        ran.append(args)
        raise AssertionError

    names = ["__repr__", "__str__", "__iter__", "__len__", "__getitem__", "__getattribute__"]
    for base in object, Mapping:
        client = type("Client", (base,), dict.fromkeys(names, trap))()
        assert capture([client]) == [{"$unread": f"an instance of {type(client).__module__}.Client"}]
    assert ran == []


def test_generators_and_files_are_not_consumed():
    numbers, file = (n for n in [1, 2]), io.StringIO("text")
    assert all(map(is_unread, capture([numbers, file])))
    assert (list(numbers), file.read()) == ([1, 2], "text")


def test_what_a_class_hides_stays_hidden():
    @dataclass
    class Client:
        region: str
        key: str = field(repr=False)

    assert capture(Client("eu", "hunter2")) == {
        "region": "eu",
        "key": {"$unread": "a field that its class hides"},
    }
    assert "hunter2" not in str(capture([pydantic.SecretStr("hunter2"), pydantic.SecretBytes(b"hunter2")]))


def cyclic():
    value = {"a": []}
    value["a"].append(value)
    return value


def nested(levels, width):
    value = ["leaf"]
    for _ in range(levels):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (cyclic, "a cycle"),
        (lambda: nested(100_000, 1), "levels deep"),
        (lambda: nested(50, 2), "repeated values"),
        (lambda: ["x" * 1_000_000] * 1000, "characters"),
        (lambda: [10**5000], "too long"),
        (lambda: [Decimal("1e999999")], "too long"),
        (lambda: [range(10**12)], "too large"),
        (lambda: [numpy.broadcast_to(0, (10**6, 10**6))], "too large"),
        (lambda: [numpy.empty((10**12, 0))], "too large"),
    ],
)
def test_a_cut_is_reported_and_makes_pii_err(build, why):
    unread = []
    snapshot = capture(build(), unread)
    assert why in unread[0]
    assert len(mask(snapshot)[0]) < 5_000_000
    with pytest.raises(ValueError, match="could not be read"):
        pii(snapshot)


def test_an_oversized_argument_leaves_the_others(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARS", 100)
    for big in "x" * 101, ["x" * 60] * 2, "é" * 101:
        snapshot = capture({"before": "1", "big": big, "after": "2"})
        assert (snapshot["before"], is_unread(snapshot["big"]), snapshot["after"]) == ("1", True, "2")


def test_sharing_is_no_cycle():
    row = {"a": 1}
    assert capture([row] * 1000) == [{"a": 1}] * 1000


def test_a_nearly_full_stack_gives_a_marker():
    def descend(levels):
        return descend(levels - 1) if levels else capture(nested(60, 1))

    depth, frame = 0, sys._getframe()
    while frame := frame.f_back:
        depth += 1
    assert "too deep for the stack" in str(descend(sys.getrecursionlimit() - depth - 70))


scalars = (
    st.none()
    | st.integers()
    | st.floats()
    | st.decimals(allow_nan=False)
    | st.text(st.characters())
    | st.binary()
    | st.dates()
    | st.complex_numbers()
)


@given(
    st.recursive(
        scalars, lambda v: st.lists(v) | st.dictionaries(scalars, v) | st.sets(scalars), max_leaves=15
    )
)
def test_any_value_becomes_storable(value):
    snapshot = capture(value)
    assert_plain(snapshot)
    content, is_json, _ = mask(snapshot)
    stored = from_json(content) if is_json else content.decode()
    if isinstance(value, dict | list | set):
        assert len(stored) == len(value)
