"""The SQLite state and its journal: against the state in memory, under kills, and from an older release."""

import itertools
import os
import random
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from policy_helpers import ALLOW_ALL, NOW, call, decide, deny_unless, engine_of

from execproof.policies.approvals import Approvals
from execproof.policies.counters import DAY, SECOND
from execproof.policies.state import database, journal, sqlite
from execproof.policies.state.memory import MemoryState
from execproof.policies.state.sqlite import SqliteState

HOUR = 3600 * SECOND
V1 = Path(__file__).parent.parent / "fixtures" / "state" / "v1.db"
V1_NOON = 2_199_960_000 * SECOND
COUNTERS = [
    {"name": name, "add": "action.params.x", "per": "context.user.id", "window": window}
    for name, window in (("today", "day"), ("recent", "2h"))
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def small(monkeypatch):
    """Limits that a few calls reach."""
    monkeypatch.setattr(journal, "SIZE", 1500)
    monkeypatch.setattr(database, "_READ_AHEAD", 1)
    monkeypatch.setattr(sqlite, "_REMEMBERED_KEYS", 5)


def counting(state, *conditions):
    return engine_of(ALLOW_ALL, deny_unless("true", *conditions), counters=COUNTERS, state=state)


def totals(engine, **step):
    return [count.total for count in decide(engine, call({"x": 0}, **step)).record.counters]


@pytest.mark.parametrize("seed", range(6))
def test_processes_that_share_a_file_count_like_one_in_memory(path, small, seed):
    chance, now, past = random.Random(seed), V1_NOON - 12 * HOUR, []
    engines = [counting(SqliteState(path), "context.recent < 40") for _ in range(1 + seed % 3)]
    model = counting(MemoryState(), "context.recent < 40")

    def shown(decision):
        return decision.verdict, [(c.ordinal, c.total, c.add) for c in decision.record.counters]

    for number in range(500):
        engine, kind = chance.choice(engines), chance.random()
        now += chance.choice([0, 0, 1, 300, 600, -200]) * SECOND
        step, action_id = (
            call({"x": chance.choice([0, 0.1, 7])}, user=chance.choice("aaaabbcd"), now=now),
            number,
        )
        if kind < 0.02:
            assert engine.state.forget("b") == model.state.forget("b")
        elif kind < 0.05:
            engine.state.close()
        elif kind < 0.15 and past:
            _, _, mine, its = chance.choice(past[-30:])
            engine.undo(mine)
            model.undo(its)
        elif kind < 0.3 and past:
            step, action_id, *_ = chance.choice(past[-30:])
        mine, its = (one.decide(step, f"a{action_id}", new_id=action_id == number) for one in (engine, model))
        assert shown(mine) == shown(its)
        past.append((step, action_id, mine, its))


def stop_at(number, stop):
    """Call `stop` before that line of the code that changes the store.

    A line counts once: from Python 3.12, a comprehension's would count for each item.
    """
    lines = set()

    def tracer(frame, event, _):
        if frame.f_code.co_name in ("append", "announce_fold", "clear", "fold", "_commit"):
            if event == "line":
                lines.add((frame.f_code, frame.f_lineno))
                if len(lines) > number:
                    stop()
            return tracer
        return None

    sys.settrace(tracer)


def interrupted_at(number, work):
    previous = sys.gettrace()
    try:
        stop_at(number, lambda: signal.default_int_handler(signal.SIGINT, None))
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def killed_at(number, work):
    if not (child := os.fork()):
        try:
            stop_at(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("stopped_at", [killed_at, interrupted_at])
def test_a_process_stopped_at_any_line_adds_all_or_nothing(path, monkeypatch, folds, stopped_at):
    monkeypatch.setattr(sqlite, "_open_states", set())
    survivor = counting(SqliteState(path))
    sqlite._open_states.clear()  # so that the forks do not close it, and it must notice what they did
    victim, outcomes, expected = counting(SqliteState(path)), set(), 0

    def add():
        with monkeypatch.context() as patch:
            if folds:
                patch.setattr(sqlite, "_FOLD_AFTER", -1)
            victim.state.close()
            decide(victim, call({"x": 100}))

    for number in itertools.count():
        stopped = stopped_at(number, add)
        decide(survivor, call({"x": 1}))
        with closing(SqliteState(path)) as newcomer:
            today, recent = totals(counting(newcomer))
        assert today == recent
        outcomes.add(int(today) - expected)
        expected = int(today)
        if not stopped:
            break
    assert outcomes == {1, 101}


@pytest.mark.parametrize(("damaged", "left"), [(None, "111"), (b"a3", "11"), (b"a2", "1")])
def test_a_torn_record_ends_the_journal(path, damaged, left):
    engine = counting(SqliteState(path))
    for number, x in enumerate((1, 10, 100), 1):
        engine.decide(call({"x": x}), f"torn-a{number}")
    engine.state.close()
    counts = path.with_name("state.db-counts")
    if damaged:
        counts.write_bytes(counts.read_bytes().replace(b"torn-" + damaged, bytes(7)))
    assert totals(engine) == totals(counting(SqliteState(path))) == [left, left]


def test_a_journal_that_the_database_has_taken_in_is_not_applied_again(path):
    engine, counts = counting(SqliteState(path)), path.with_name("state.db-counts")
    decide(engine, call({"x": 1}))
    stale = counts.read_bytes()
    decide(engine, call({"x": 2}))
    engine.state.forget("someone else")
    engine.state.close()
    counts.write_bytes(stale)
    assert totals(engine) == ["3", "3"]


def test_an_addition_that_was_given_back_does_not_lapse_as_well(path):
    engine = counting(SqliteState(path))
    first = decide(engine, call({"x": 1}))
    decide(engine, call({"x": 10}, now=NOW + 2 * HOUR - 1))  # late enough to fold the journal
    engine.undo(first)
    assert totals(engine, now=NOW + 2 * HOUR)[1] == "10"


def test_a_link_to_the_file_shares_its_totals(path):
    decide(counting(SqliteState(path)), call({"x": 1}))
    path.with_name("link.db").symlink_to(path)
    assert totals(counting(SqliteState(path.with_name("link.db")))) == ["1", "1"]


def test_a_process_that_holds_the_lock_too_long_makes_others_deny(path, monkeypatch):
    monkeypatch.setattr(journal, "BUSY_SECONDS", 0.01)
    engine = counting(SqliteState(path), "context.today < 5")
    assert totals(engine) == ["0", "0"]
    with closing(journal.Journal(path.with_name("state.db-counts"), path.stat())) as holder:
        holder.lock()
        assert decide(engine, call({"x": 1})).blocked
    assert totals(engine) == ["0", "0"]


def test_a_process_that_is_stuck_opening_the_file_makes_others_deny(path, monkeypatch):
    monkeypatch.setattr(journal, "BUSY_SECONDS", 0.01)
    engine = counting(SqliteState(path), "context.today < 5")
    with path.with_name("state.db.lock").open("w") as turn:
        journal.lock_file(turn.fileno())
        assert decide(engine, call({"x": 1})).blocked
    assert totals(engine) == ["0", "0"]


def test_a_journal_that_is_deleted_in_use_gets_no_twin(path, caplog):
    first, second = (counting(SqliteState(path), "context.today < 5") for _ in range(2))
    decide(first, call({"x": 1}))
    path.with_name("state.db-counts").unlink()
    assert decide(second, call({"x": 1})).blocked
    assert "state.db-counts was deleted while in use" in caplog.text
    first.state.forget("someone else")  # which folds the journal
    first.state.close()
    assert totals(second) == ["1", "1"]


@pytest.mark.parametrize("same_count", [False, True])
def test_processes_agree_again_after_their_journal_is_overwritten(path, same_count):
    first, counts = counting(SqliteState(path)), path.with_name("state.db-counts")
    decide(first, call({"x": 1}))
    older = counts.read_bytes()
    decide(first, call({"x": 10}))
    if same_count:  # of appends, but not of folds
        older = counts.read_bytes()[:8] + b"\7" + older[9:]
    counts.write_bytes(older)
    assert totals(first, user="new") == ["0", "0"]
    decide(counting(SqliteState(path)), call({"x": 100}))
    assert totals(first) == ["101", "101"]


def test_a_copy_of_the_journal_is_left_with_no_holes(path):
    engine, counts = counting(SqliteState(path)), path.with_name("state.db-counts")
    decide(engine, call({"x": 1}))
    engine.state.close()
    counts.write_bytes(counts.read_bytes()[:4096])
    os.truncate(counts, journal.SIZE)
    assert totals(engine) == ["1", "1"]
    assert counts.stat().st_blocks * 512 >= journal.SIZE


@pytest.mark.parametrize(("age", "synced"), [(SECOND, False), (60 * SECOND, True), (-SECOND, True)])
def test_old_additions_reach_the_disk_before_their_journal_is_cleared(path, monkeypatch, age, synced):
    engine, fold, levels = counting(SqliteState(path)), database.Database.fold, []

    def watched(db, *arguments):
        levels.extend(db.execute("PRAGMA synchronous").fetchone())
        return fold(db, *arguments)

    decide(engine, call({"x": 1}))
    monkeypatch.setattr(database.Database, "fold", watched)
    monkeypatch.setattr(sqlite, "_FOLD_KEYS", 0)
    decide(engine, call({"x": 1}, now=NOW + age))
    assert levels == [2 if synced else 1]  # FULL or NORMAL


def test_the_file_holds_only_what_has_not_expired(path, small):
    engine = counting(SqliteState(path))
    for day in range(400):
        decide(engine, call({"x": 1}, user="regular", now=NOW + day * DAY))
        decide(engine, call({"x": 1}, user=f"u{day}", now=NOW + day * DAY))
    with closing(sqlite3.connect(path)) as db:
        kept = [db.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in ("series", "additions")]
    assert all(90 < rows < 105 for rows in kept)  # a rolling total stays 90 days, a day's 3


def test_a_file_of_version_1_keeps_its_totals_history_and_approvals(path):
    """ann added 0.1 at noon as a0 and 2 an hour later; bob added 5 and called `quit`."""
    shutil.copy(V1, path)
    state, later = SqliteState(path), V1_NOON + 2 * HOUR
    engine = counting(state, "!attempted('quit', 'session')")
    again = engine.decide(call({"x": 0.1}, user="ann", session="ann", now=V1_NOON), "a0")
    assert [(count.ordinal, count.total) for count in again.record.counters] == [(1, "0"), (1, "0")]
    assert totals(engine, user="ann", session="ann", now=later) == ["2.1", "2.0"]
    assert [decide(engine, call({"x": 1}, session=name)).blocked for name in ("ann", "bob")] == [False, True]
    queue = Approvals(state, lambda: V1_NOON)
    queue.approve("waiting", "risk-desk")
    assert queue.use("waiting", call(user="ann")).status == "used"
    assert state.forget("bob") == 4


def test_a_running_process_of_version_1_cannot_keep_its_own_totals(path):
    shutil.copy(V1, path)
    with closing(sqlite3.connect(path)) as old:
        assert old.execute("SELECT ordinal FROM totals").fetchall()
        SqliteState(path).secret()
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            old.execute("SELECT ordinal FROM totals")
        assert old.execute("PRAGMA user_version").fetchone() == (2,)
