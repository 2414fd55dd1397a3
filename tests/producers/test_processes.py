import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from evidence import rows, run_agent

AGENT = """
import os, sys
from execproof import Guard
guard = Guard(None)
work = guard.tool(lambda number: number, name="work")
"""


def test_an_agent_killed_inside_a_tool_leaves_that_action_in_an_unfinished_trace(home, cli):
    source = """
@guard.tool
def wire(amount):
    os.kill(os.getpid(), 9)
with guard.trace(user="u1"):
    wire(700)
"""
    run_agent(AGENT + source, code=-signal.SIGKILL)
    ((trace_id, status),) = rows("SELECT trace_id, status FROM traces")
    assert "unfinished" in status
    assert rows("SELECT kind, params FROM events WHERE seq > 0") == [("action", '{"amount":700}')]
    shown = cli("show", trace_id[:8]).stdout
    assert "unfinished" in shown
    assert '{"amount":700}' in shown


def test_forked_children_write_their_own_chains(home):
    source = """
import multiprocessing
def child(number):
    work(number)
with guard.trace(user="u1"):
    work(0)
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=child, args=[number]) for number in (1, 2, 3)]
    for process in children:
        process.start()
    for process in children:
        process.join()
    if not os.fork():
        work(4)
        sys.exit()
    os.wait()
    work(5)
"""
    run_agent(AGENT + source)
    assert rows("SELECT result FROM events WHERE kind = 'observation' ORDER BY result") == [
        (n,) for n in "012345"
    ]
    assert rows("SELECT user_id, status FROM traces") == [("u1", "complete")]
    assert rows("SELECT count() FROM violations") == [(0,)]


def test_many_processes_start_in_one_new_home_while_it_is_read(home):
    with ThreadPoolExecutor(6) as pool:
        agents = [pool.submit(run_agent, AGENT + "for number in range(300): work(number)") for _ in range(6)]
        while not all(agent.done() for agent in agents):
            rows("SELECT 1")
        for agent in agents:
            agent.result()
    assert rows("SELECT status, count(), sum(events) FROM traces GROUP BY status") == [
        ("complete", 1800, 7200)
    ]
    assert rows("SELECT count() FROM rejected") == [(0,)]
    assert not list((home / "spool").glob("*.wal"))


def test_an_agent_loads_no_server_code(home):
    source = AGENT + "work(1)\nprint(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", source], text=True).split())
    assert "execproof" in loaded
    assert not loaded & {
        "faust",
        "aiokafka",
        "chdb",
        "clickhouse_connect",
        "fastapi",
        "starlette",
        "httpx",
        "click",
    }


def test_a_fork_inherits_no_lock_from_a_thread_that_is_deciding(home):
    source = """
import os, signal, threading, time
from execproof import Guard
from execproof.policies.sets import PolicySet

held, entered = threading.Lock(), threading.Event()  # stands for a library's own lock

def estimate(params):
    with held:
        entered.set()
        time.sleep(0.3)
    return 1

guard = Guard(PolicySet.parse('''
counters: [{name: calls, window: day}]
policies: [{policy_id: few, effect: ALLOW, conditions: [context.calls < 2]}]
'''))
pay = guard.tool(lambda: "paid", name="pay", cost=estimate)
threading.Thread(target=pay).start()
entered.wait()
if not os.fork():
    signal.alarm(30)
    os._exit(pay() != "paid")
print(os.wait()[1])
"""
    assert run_agent(source) == "0"
