import pytest

from execproof.schemas.settings import load_settings
from execproof.streams.access import StoreAccess


@pytest.fixture
def embedded(home):
    """Settings without Kafka. The store stays open for the test, since opening it is slow."""
    settings = load_settings()
    with StoreAccess.shared(settings):
        yield settings


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.kafka)])
def either(request):
    if request.param == "kafka":  # the mock cluster cannot find an offset by time, which subscribers do
        request.getfixturevalue("real_broker")
    return request.getfixturevalue(request.param)


@pytest.fixture
def quick(monkeypatch):
    """The same pacing and retries, on a shorter scale."""
    monkeypatch.setattr("execproof.sinks.posting.FIRST_RETRY_SECONDS", 0.02)
    monkeypatch.setattr("execproof.streams.alerts.GAP_SECONDS", 0.02)
    monkeypatch.setattr("execproof.streams.alerts._POLL_SECONDS", 0.05)
    monkeypatch.setattr("execproof.streams.exporter.POLL_SECONDS", 0.05)
