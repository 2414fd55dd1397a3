import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(os.environ.get("EXECPROOF_TOOLS", Path.home() / ".cache" / "execproof-tools"))
os.environ["PATH"] = os.pathsep.join(
    [str(Path(sys.executable).parent), str(TOOLS / "bin"), os.environ["PATH"]]
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def usual_recursion_limit():
    """The test chain's libraries raise it on import, and then deep input would overflow the C stack."""
    sys.setrecursionlimit(1000)


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home, with no settings from outside the test."""
    for name in [name for name in os.environ if name.startswith("EXECPROOF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("EXECPROOF_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def cli():
    """Run the installed command and insist on its exit code. Keyword `env` adds variables."""

    def run(*args, code=0, env=None, **options):
        done = subprocess.run(
            ["execproof", *map(str, args)],
            capture_output=True,
            text=True,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            **options,
        )
        assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    return run


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nCI allows no skipped test.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
