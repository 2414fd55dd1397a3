"""The example agent of docker-compose.yml: it gives one refund and is refused another."""

import argparse
import signal
import sys
import time
from pathlib import Path

from execproof import Denied, Guard

guard = Guard(policies=Path(__file__).with_name("policies.yaml"), agent="support")


@guard.tool
def refund(order_id: str, amount: float) -> str:
    return f"refunded {amount} on order {order_id}"


def serve_customer(order_id: str, amount: float) -> None:
    with guard.trace(user={"id": "u1"}) as trace:
        trace.instruction(f"Refund {amount} on order {order_id}")
        try:
            answer = refund(order_id, amount)
        except Denied as denied:
            answer = str(denied)
        trace.answer(answer)
    print(trace.id, answer, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=float, metavar="SECONDS", help="repeat until stopped")
    every = parser.parse_args().every
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a normal exit ships the last events
    while True:
        serve_customer("123", 40)
        serve_customer("124", 900)
        if not every:
            break
        time.sleep(every)
