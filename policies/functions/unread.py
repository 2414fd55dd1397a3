"""The marker that stands in a snapshot wherever part of the real value could not be read."""

from typing import Final

UNREAD: Final = "$unread"  # the marker is {"$unread": why}


def is_unread(value: object) -> bool:
    """Whether this is the marker. Nothing can be concluded about what it stands for."""
    return type(value) is dict and UNREAD in value
