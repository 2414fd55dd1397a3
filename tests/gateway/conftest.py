import pytest
from conformance.driver import POLICIES

from execproof import Guard


@pytest.fixture
def guard(home):
    return Guard(POLICIES, "gateway", approval_seconds=60)
