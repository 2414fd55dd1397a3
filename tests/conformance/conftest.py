import os

import pytest
from conformance.driver import AGENT, POLICIES

from execproof import Guard

pytest.register_assert_rewrite("conformance.suite", "conformance.frameworks")

# The frameworks' own tracing would send test data to their makers.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")


@pytest.fixture
def guard(home):
    return Guard(POLICIES, AGENT, approval_seconds=60)
