from manual import commands
from shop_site import run


def test_the_examples_run(site):
    trace_id = site.converse("u1")
    printed = [
        run(*(trace_id if word == "TRACE_ID" else word for word in command))
        for page in ("docs/verify.md", "docs/erasure.md")
        for command in commands(page)
    ]
    assert f"Verified: trace {trace_id}, 7 events, 1 violation" in printed[2]
    assert printed[-3].split() == [trace_id]
    assert "7 bodies, under 1 logged erasure" in printed[-1]
