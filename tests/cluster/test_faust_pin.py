"""streams/faust_app.py reaches into Faust and aiokafka. These fail when what it relies on moves."""

import inspect
from importlib.metadata import version

from aiokafka.consumer.fetcher import Fetcher
from aiokafka.structs import ConsumerRecord
from faust.transport.conductor import ConductorCompiler
from faust.transport.consumer import Consumer
from faust.types import TP

from execproof.streams.faust_app import CarrierScheduler


def test_the_versions_are_those_that_the_fault_run_passed_on():
    """Before changing these, run benchmarks/faults.py and benchmarks/pipeline.py."""
    assert version("faust-streaming") == "0.15.3"
    assert version("aiokafka").startswith("0.14.")


def test_what_is_overridden_is_still_used():
    assert "self._fetch_max_wait_ms," in inspect.getsource(Fetcher._get_actions_per_node)
    assert "app.consumer.on_buffer_full" in inspect.getsource(ConductorCompiler)
    assert "self.scheduler.iterate(records)" in inspect.getsource(Consumer.getmany)


def test_a_fetch_becomes_one_carrier_at_its_last_offset():
    records = [ConsumerRecord("t", 1, offset, 0, 0, b"k", b"v", None, 1, 1, ()) for offset in (7, 8, 9)]
    ((place, carrier),) = CarrierScheduler().iterate({TP("t", 1): records, TP("t", 2): []})
    assert (place, carrier.offset, carrier.value.records) == (TP("t", 1), 9, records)
