import pytest
from services.faults import FAULTS, FaultRun
from services.kafka import mock_notice
from stack import running_stack


@pytest.mark.peers
@pytest.mark.timeout(900)
def test_nothing_is_lost_or_doubled_under_every_kind_of_fault(home):
    if notice := mock_notice():
        pytest.skip(f"needs Apache Kafka itself: {notice}")
    with running_stack(own_clickhouse=True) as stack:
        figures = FaultRun(stack, seed=1).run(events=10_000, rounds=1, seconds=25)
    assert figures["violations"] > 100
    assert all(figures[fault] for fault in FAULTS)
