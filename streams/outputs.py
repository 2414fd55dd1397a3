"""Publishing to the log from outside a worker."""

from collections.abc import Sequence
from contextlib import closing

from execproof.schemas.entries import Entry
from execproof.schemas.publisher import Publisher
from execproof.schemas.settings import Settings


def publish_entries(settings: Settings, entries: Sequence[Entry]) -> None:
    """Returns once the seals topic has them."""
    with closing(Publisher(settings)) as publisher:
        publisher.entries(entries)
