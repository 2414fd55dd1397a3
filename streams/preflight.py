"""What a worker checks before it takes partitions, since afterwards it would do harm or hold them up."""

from execproof.schemas.admin import Admin
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.reader import Reader
from execproof.schemas.settings import Settings
from execproof.schemas.topics import LOG_CONFIG, ensure_topics, how_to_set
from execproof.sinks.store import Store
from execproof.streams.alerts import Alerts
from execproof.streams.auditor import Auditor
from execproof.streams.exporter import Exporter
from execproof.streams.log import Sequencer


def check_settings(settings: Settings) -> None:
    """These start only with the seals partition, which may come much later."""
    Alerts(settings)
    Exporter(settings)


def prepare_topics(settings: Settings) -> None:
    """Refuses a seals topic, made by someone else, that would forget or misdate entries of the log."""
    ensure_topics(settings)
    if unmet := Admin(settings).unmet("seals", LOG_CONFIG):
        topic = settings.topic("seals")
        raise InputError(f"topic {topic} is the log and must be kept whole; {how_to_set(topic, unmet)}")


def check_store(store: Store) -> None:
    """Refuses wrong policies, another home's keys, and a store that has lost what the group committed."""
    settings = store.settings
    Auditor(settings, store).refresh()
    with Reader(settings) as reader:
        (committed,) = reader.committed("seals", 1)  # read first: the store is always ahead of it
        logged = Sequencer(settings, store).next_offset
        if any(reader.read("seals", 0, range(logged, committed))):
            raise EvidenceError(
                f"database {store.name} lacks what the workers have already processed, as after a restore;"
                " run `execproof rebuild` before starting them"
            )
