"""Chains against their plain definition, on runs that are repeated, reordered, lost and forked."""

import random
from collections import Counter

from msgspec.structs import replace

from execproof.anchoring.chains import FORK, GAP, UNFINISHED, Chains
from execproof.schemas.events import END, NO_HASH, Event, hash_event, link


def histories(chance, writer):
    """One writer's chain, and rivals that leave it somewhere."""
    found = [[]]
    for _ in range(3):
        events = chance.choice(found)[: chance.randrange(10)]
        for position in range(len(events), 10):
            kind = END if chance.random() < 0.4 else "thought"
            event = Event(bytes(16), writer, position, 0, kind, "", "", "", 0, chance.randbytes(16), b"", b"")
            link(event, hash_event(events[-1]) if events else NO_HASH)
            events.append(event)
        found.append(events)
    return found[1:]


def around(event, kept):
    """`kept` has the first event that claimed each writer's position."""
    return (kept.get((event.writer, event.position + step)) for step in (-1, 0, 1))


def misfills(event, kept):
    before, here, after = around(event, kept)
    return bool(before and after and not here and event.previous != hash_event(before))


def fault_of(event, kept):
    before, here, after = around(event, kept)
    if here or any(a and b and b.previous != hash_event(a) for a, b in ((before, event), (event, after))):
        return FORK
    return GAP if event.position and not before else None


def test_runs_in_any_order_show_the_faults_that_their_events_show_one_by_one():
    chance, met = random.Random(1), Counter()
    for _ in range(300):
        choices = [one for writer in (b"a" * 8, b"b" * 8) for one in histories(chance, writer)]
        choices = chance.sample(choices, chance.randint(1, 4))
        chains, kept, held, forked, misfilled = Chains(), {}, [], False, False
        for _ in range(8):
            start = chance.choice([0, chance.randrange(10)])
            run = chance.choice(choices)[start : start + chance.randint(1, 6)]
            events, hashes = chains.unheld(run, list(map(hash_event, run)))
            assert list(events) == [event for event in run if event not in held]
            due = {}
            for at, event in enumerate(events):
                due[at] = fault_of(event, kept)
                misfilled |= misfills(event, kept)
                kept.setdefault((event.writer, event.position), event)
            held += events
            assert chains.extend(events, hashes) == {at: fault for at, fault in due.items() if fault}
            forked |= FORK in due.values()
            last = {writer: event for (writer, _), event in sorted(kept.items())}
            present = {
                FORK: forked,
                GAP: misfilled
                or any(position and (writer, position - 1) not in kept for writer, position in kept),
                UNFINISHED: any(event.kind != END for event in last.values()),
            }
            assert chains.faults() == tuple(name for name in present if present[name])
            assert chains.ended != present[UNFINISHED]
            met[chains.faults()] += 1
    assert len(met) == 8


def test_a_gap_stays_if_the_event_that_fills_it_does_not_follow_the_one_before():
    first, second, third, *_ = histories(random.Random(1), b"a" * 8)[0]
    for filling, faults in ((second, set()), (replace(second, previous=b"x" * 32), {FORK, GAP})):
        chains, events = Chains(), [first, third, filling]
        chains.extend(events, list(map(hash_event, events)))
        assert set(chains.faults()) - {UNFINISHED} == faults


def test_events_that_only_claim_to_be_one_run_are_judged_apart():
    first, second, *_ = histories(random.Random(1), b"a" * 8)[0]
    for change, faults in (
        ({}, {}),
        ({"position": 5}, {1: GAP}),
        ({"writer": b"b" * 8}, {1: GAP}),
        ({"previous": b"x" * 32}, {1: FORK}),
    ):
        events = [first, replace(second, **change)]
        assert Chains().extend(events, list(map(hash_event, events))) == faults
