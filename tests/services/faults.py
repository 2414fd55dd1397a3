"""A seeded run of a cluster under faults, and the checks that nothing was lost or doubled.

Agents are real processes with a Guard. Each keeps its own account of what it did, and the store and the
violations topic are compared with that.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

from execproof.schemas import wire
from execproof.schemas.settings import load_settings
from services.observing import partitions_of, wait_sealed
from services.processes import EXECPROOF, Process, wait_until
from services.records import read_topic

POLICIES = """
policy_set: faults
policies:
  - {policy_id: tools, effect: ALLOW}
  - {policy_id: limit, effect: DENY, conditions: [action.params.amount <= 500]}
  - {policy_id: audited, effect: ALERT, mode: audit, conditions: [action.params.amount % 50 != 7]}
"""

AGENT = """
import json, random, sys, time
from execproof import Denied, Guard

policies, account, seed, events, seconds = sys.argv[1:3] + [int(each) for each in sys.argv[3:]]
guard, chance, done = Guard(policies=policies, agent=f"agent {seed}"), random.Random(seed), {}

@guard.tool
def refund(amount):
    return "done"

began, written = time.monotonic(), 0
while written < events:
    with guard.trace(user={"id": f"u{chance.randrange(100)}"}) as trace:
        trace.instruction("refund")
        count, violations = 2, []
        for _ in range(chance.randrange(1, 16)):
            amount = chance.randrange(1, 530)
            violations += [[count, "limit"]] * (amount > 500) + [[count, "audited"]] * (amount % 50 == 7)
            try:
                refund(amount)
                count += 2
            except Denied:
                count += 1
            time.sleep(max(0, began + seconds * (written + count) / events - time.monotonic()))
    done[trace.id] = {"events": count + 1, "violations": violations}
    written += count + 1
with open(account, "w") as file:
    json.dump(done, file)
"""

SESSION_SECONDS = 3
FAULTS = ("kill_worker", "kill_sequencer", "freeze", "add", "remove", "restart_kafka", "hide_clickhouse")


class FaultRun:
    def __init__(self, stack, seed, say=print):
        self.stack, self.chance, self.seed, self.say = stack, random.Random(seed), seed, say
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("EXECPROOF_")}
        self.env |= stack.variables | {
            "EXECPROOF_KAFKA": f"{stack.broker.address}?session_seconds={SESSION_SECONDS}",
            "EXECPROOF_IDLE_SECONDS": "4",
            "EXECPROOF_ANCHOR_SECONDS": "2",
        }
        self.settings = load_settings(
            home=self.env["EXECPROOF_HOME"], kafka=stack.broker.address, clickhouse=stack.clickhouse.url
        )
        self.workers, self.started, self.done = [], [], Counter()

    def cli(self, *arguments):
        done = subprocess.run([EXECPROOF, *map(str, arguments)], env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{arguments}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done.stdout

    def add(self):
        log = self.stack.folder / f"worker-{len(self.started)}.log"
        worker = Process([EXECPROOF, "worker"], log, self.env).start()
        self.workers.append(worker)
        self.started.append(worker)
        worker.wait_until(lambda: "assigned" in worker.output(), "it joined", 300)

    def remove(self):
        while len(self.workers) < 2:
            self.add()
        while len(self.workers) > 1:
            worker = self.workers.pop(self.chance.randrange(len(self.workers)))
            assert worker.terminate() == 0, worker.output()[-3000:]

    def _sequencer(self):
        return wait_until(lambda: [w for w in self.workers if "seals/0" in partitions_of(w)], "a sequencer")[
            0
        ]

    def kill_worker(self, worker=None):
        worker = worker or self.chance.choice(self.workers)
        self.workers.remove(worker)
        worker.kill()
        self.add()

    def kill_sequencer(self):
        self.kill_worker(self._sequencer())

    def freeze(self):
        """The sequencer sleeps until another has taken over and worked, then wakes with stale state."""
        if len(self.workers) < 2:
            self.add()
        frozen = self._sequencer()
        frozen.popen.send_signal(signal.SIGSTOP)
        others = [worker for worker in self.workers if worker is not frozen]
        wait_until(lambda: any("seals/0" in partitions_of(worker) for worker in others), "the takeover")
        time.sleep(2)
        frozen.popen.send_signal(signal.SIGCONT)

    def restart_kafka(self):
        self.stack.broker.kill()
        time.sleep(2)
        self.stack.broker.start()

    def hide_clickhouse(self):
        self.stack.clickhouse.kill()
        time.sleep(SESSION_SECONDS + 1)
        self.stack.clickhouse.start()

    def run(self, events, rounds, seconds):
        """Agents spread their events over `seconds`. Faults go on until both they and the rounds are done."""
        folder, agents = self.stack.folder, []
        (folder / "policies.yaml").write_text(POLICIES)
        try:
            self.cli("anchor", "add", "rfc3161", self.stack.authority.url, "--root", self.stack.authority.ca)
            self.add()
            for number in range(2):
                job = [folder / f"account-{number}.json", self.seed + number, events // 2, seconds]
                command = [sys.executable, "-c", AGENT, folder / "policies.yaml", *job]
                agents.append(Process(command, folder / f"agent-{number}.log", self.env).start())
            while self.done.total() < rounds * len(FAULTS) or any(agent.running for agent in agents):
                for fault in self.chance.sample(FAULTS, len(FAULTS)):
                    time.sleep(self.chance.uniform(0.2, 2))
                    self._all_alive()
                    self.say(f"{fault}, with {len(self.workers)} workers")
                    getattr(self, fault)()
                    self.done[fault] += 1
            assert [agent.popen.wait() for agent in agents] == [0, 0], [agent.output() for agent in agents]
            self.cli("ship")
            return self._check()
        finally:
            for process in self.started + agents:
                process.kill()

    def _all_alive(self):
        for worker in self.workers:
            assert worker.running, f"a worker ended by itself:\n{worker.output()[-4000:]}"

    def _check(self):
        done = {}
        for account in self.stack.folder.glob("account-*.json"):
            done |= json.loads(account.read_text())
        events = sum(trace["events"] for trace in done.values())
        violations = sorted((name, *found) for name, trace in done.items() for found in trace["violations"])
        store = wait_sealed(self.settings, len(done), events, timeout=600)
        self._all_alive()
        for worker in self.workers:
            assert worker.terminate() == 0

        stored = store.select("SELECT trace_id, count(), uniqExact(seq), max(seq) + 1 FROM events GROUP BY 1")
        assert {row[0]: set(row[1:]) for row in stored} == {name: {t["events"]} for name, t in done.items()}
        assert sorted(store.select("SELECT trace_id, seq, policy_id FROM violations")) == violations
        published = (wire.decode_violation(each.value()) for each in read_topic(self.settings, "violations"))
        assert (
            sorted((v.trace_id, v.seq, v.policy_id) for v in {v.id: v for v in published}.values())
            == violations
        )
        assert store.select("SELECT DISTINCT status FROM traces") == [("complete",)]
        assert store.value("SELECT count() FROM rejected") == 0
        assert not store.select("SELECT size FROM checkpoint_rows GROUP BY size HAVING uniqExact(note) > 1")
        self.say(self.cli("verify"))
        checkpoints = store.value("SELECT uniqExact(size) FROM checkpoint_rows")
        figures = {"events": events, "traces": len(done), "violations": len(violations)}
        return figures | {"checkpoints": checkpoints, "workers": len(self.started)} | self.done
