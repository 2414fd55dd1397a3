import os

import pytest

pytest.register_assert_rewrite("conformance.suite")

# The frameworks' own tracing would send test data to their makers.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
