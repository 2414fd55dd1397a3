import tracemalloc

from execproof.policies.claims import Claims


def test_every_claim_is_held_against_later_ones_in_a_few_bytes():
    claims, count = Claims(), 3000
    tracemalloc.start()
    assert all(claims.admit(("refunds", number), (number, 1)) for number in range(count))
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 40 * count
    for number in range(count):
        assert ("refunds", number) in claims
        assert ("refunds", str(number)) not in claims
        assert not claims.admit(("refunds", number), (number + 1, 1))
        assert claims.admit(("refunds", number), (number, 1))
