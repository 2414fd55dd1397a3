from urllib.parse import urlsplit

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from execproof.policies.functions.hosts import host
from execproof.policies.functions.pii import pii
from execproof.policies.functions.sql import tables


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://pay.example.com", "pay.example.com"),
        ("HTTPS://Pay.Example.COM.:8443/a b?c=@d#e", "pay.example.com"),
        ("https://pay.example.com@other.example/", "other.example"),
        ("https://ann:pw@pay.example.com/", "pay.example.com"),
        ("https://other.example?pay.example.com", "other.example"),
        ("http://192.0.2.1:80", "192.0.2.1"),
        ("http://[2001:DB8:0::1]:80/", "2001:db8::1"),
        ("http://[::ffff:192.0.2.1]/", "192.0.2.1"),
        ("https://xn--bcher-kva.example/é", "xn--bcher-kva.example"),
    ],
)
def test_host(url, name):
    assert host(url) == name


@pytest.mark.parametrize(
    "url",
    [
        None,
        "private.example",
        "//private.example",
        "ftp://private.example",
        "file:///private",
        "https:private.example",
        "https:///private.example",
        "https://",
        " https://private.example",
        "https://private.example\n",
        "https://priv\tate.example",
        "https://a.example\\@private.example",
        "https://a@b@private.example",
        "https://a.example;@private.example",
        "https://private%2eexample",
        "https://private\u3002example",
        "https://private..example",
        "https://private.example:99999",
        "https://private.example:80:80",
        "http://3221225985",
        "http://0xc0.0.2.1",
        "http://192.0.513",
        "http://192.0.2.01",
        "http://[2001:db8::1%25eth0]",
    ],
)
def test_host_refuses_without_quoting(url):
    with pytest.raises(ValueError, match="host") as error:
        host(url)
    assert "private" not in str(error.value)


@given(st.lists(st.sampled_from(["a", "B.c", "b.example", *"@:/?#\\. %;[]", "80"]), min_size=1, max_size=6))
def test_real_parsers_agree_with_every_accepted_host(parts):
    url = "https://" + "".join(parts)
    try:
        name = host(url)
    except ValueError:
        return
    assert name == urlsplit(url).hostname.removesuffix(".") == httpx.URL(url).host.removesuffix(".")


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ("select 1", ""),
        ("SELECT * FROM Users;", "users"),
        ('select * from "USERS" u, `Orders`, [Line Items]', "line items,orders,users"),
        ("select * from Shop.Public.Users join a on 1=1 left join b using (id)", "a,b,shop.public.users"),
        ("select * from (a join b on 1=1)", "a,b"),
        (
            "select (select max(x) from a) from b where exists (select 1 from c) order by (select 1 from d)",
            "a,b,c,d",
        ),
        ("select x from a union all select x from b except select x from c", "a,b,c"),
        ("(select x from a) union (select x from b)", "a,b"),
        ("with Recent as (select * from orders) select * from Recent", "orders"),
        ("with Users as (select 1) select * from users", "users"),
        ("with recursive users as (select * from users union all select 1) select * from users", "users"),
        ("with users as u select 1 from a where 7 in u", "a,u"),
        ("with (select 1) as users select * from users", "users"),
        ("with `a.users` as (select 1) select * from `a.users`", "a.users"),
        ("select 1 union with users as (select 1) select 1 union select * from users", "users"),
        ("select * from a where id in ((users))", "a,users"),
        ("select * from a where id in (+users)", "a,users"),
        ("select top 5 convert(varchar, d, 23), eomonth(d) from a with (nolock)", "a"),
        ("select group_concat(x order by y separator ', '), monthname(d) from a use index (i)", "a"),
        ("select m['k'] from a where s = any(array['x', 'y']) and m @> '{}' and i = %(id)s", "a"),
        ("select toStartOfMonth(d), uniqExact(u), quantile(0.5)(x), 1e5, 2.5 from a", "a"),
        (";with t as (select * from a) --latest orders\nselect * from t; -- done", "a"),
        ("with orders as (select * from users) select * from orders", "users"),
        ("with users as (select * from users) select * from users", "users"),
        ("with a as (select * from b), b as (select 1) select * from a", "b"),
        ("with users as (select 1) select * from main.users", "main.users"),
        ('with "Users" as (select 1) select * from users', "users"),
        ("select * from (with users as (select 1) select * from users) t, users", "users"),
        ("with t as (select * from a) select * from t union select * from t", "a"),
        ("with recursive t as (select 1 n union all select n + 1 from t, a) select * from t", "a"),
        ("select * from users orders", "users"),
        ("select * from a where id in users", "a,users"),
        ("select * from a, lateral (select * from b) x", "a,b"),
        ("select 'it''s; from users', '' from a -- drop table b\n /* c; */ where id = $1", "a"),
        (
            "select count(*), now(), date_trunc('day', t), x::int, replace(a, 'b', 'c') from a where i = ?",
            "a",
        ),
        ("select * from a where name like 'x\\_%' and updated_at > :since limit 5", "a"),
    ],
)
def test_tables(sql, names):
    assert ",".join(tables(sql)) == names


@pytest.mark.parametrize(
    "sql",
    [
        None,
        "",
        "private",
        "select * from private where",
        "select 1; select * from private",
        "select 1 delete from private",
        "insert into private values (1)",
        "update private set a = 1",
        "drop table private",
        "pragma table_info(private)",
        "explain analyze select * from private",
        "with d as (delete from private returning *) select * from d",
        "with d as (select 1) insert into private select * from d",
        "select * into private from a",
        "select * from private for update",
        "select * from read_csv('private')",
        "select * from a, generate_series(1, 2)",
        "select * from a cross join unnest(private)",
        "select * from a, lateral private(a)",
        "select * from s.private(1)",
        "select * from a where x in private(1)",
        "select query_to_xml('select * from private', true, true, '')",
        "select private.count(1)",
        "select nextval('private')",
        "select * from a where x in (table private)",
        "select 1 /*! union select * from private */",
        "select 1 /* /* */ ' */ union select * from private -- '",
        "select 1 --1 union select * from private",
        "select 1 -- \r union select * from private",
        "select 1 # '\n union select * from private -- '",
        "select '\\'' union select * from private -- '",
        "select $$'$$ union select * from private -- '",
        "select q'[']' union select * from private -- '",
        "select a[(select 1 from private)] from b",
        "select [a]] ' ] from private -- '",
        "select 1 --x from private",
        "select 1 --load\n('private')",
        "select 1delete from private",
        "select $1from private",
        "select private.nextval from a",
        "select * from private with (tablockx)",
        "select * from a@private",
        "select in(id, private) from a",
        "select quantile(0.5)(x) from a settings additional_result_filter = 'id in private'",
        "select quantile(0.5)(x), dictGet('private', 'a', 1) from a",
        "select top 1 * from openquery(private, 'select 1')",
        "select " + "(" * 5000 + "private" + ")" * 5000,
        "select 1" + " " * 100_000,
    ],
    ids=lambda sql: str(sql)[:60],
)
def test_tables_refuses_without_quoting(sql, caplog):
    with pytest.raises(ValueError, match="tables") as error:
        tables(sql)
    assert "private" not in str(error.value) + caplog.text


def test_parsing_logs_no_value(caplog):
    assert tables("select json_extract(a, 'private[['), a -> '$.private[[' from t") == ["t"]
    assert "private" not in caplog.text


def test_backtracking_is_bounded():
    assert len(tables("select * from t " + " ".join(f"join t{n} on a = b" for n in range(60)))) == 61
    assert len(tables("select * from t " + " ".join(f"cross join t{n}" for n in range(6)))) == 7
    with pytest.raises(ValueError, match="cannot parse"):
        tables("select * from t " + " ".join(f"join t{n}" for n in range(60)))


def test_pii_looks_into_nested_values_and_keys():
    assert pii({"rows": [("ann@example.com", {"123-45-6789": None})]}) == ["email", "national_id"]
    assert pii({"ssn": 123456789}) == ["national_id"]
    assert pii({"order": 123456789}) == pii(None) == []
    with pytest.raises(ValueError, match="needs text"):
        pii(object())
