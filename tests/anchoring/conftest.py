import pytest
from simulated_log import SimulatedLog


@pytest.fixture
def log(tmp_path):
    return SimulatedLog(tmp_path / "anchors")
