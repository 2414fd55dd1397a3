"""The package as users get it: built, and installed far from the checkout."""

import json
import os
import subprocess
import sys

import pytest
from manual import ROOT

pytestmark = pytest.mark.peers


def run(*command, cwd, code=0):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("EXECPROOF_")}
    clean["EXECPROOF_HOME"] = str(cwd / "home")
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(folder, requirement):
    run("uv", "venv", "--allow-existing", "--python", sys.executable, "env", cwd=folder)
    run(
        "uv",
        "pip",
        "install",
        "--python",
        "env",
        "--constraint",
        ROOT / "constraints.txt",
        requirement,
        cwd=folder,
    )
    return folder / "env" / "bin" / "execproof"


def test_the_wheel_passes_the_demo_and_the_import_and_its_base_verifies_alone(tmp_path, shared):
    run("uv", "build", "--out-dir", tmp_path, ROOT, cwd=tmp_path)  # through the source archive
    (wheel,) = tmp_path.glob("*.whl")
    auditor = tmp_path / "auditor"
    auditor.mkdir()
    full, base = install(tmp_path, f"{wheel}[server]"), install(auditor, wheel)

    assert "The check fails" in run(full, "demo", cwd=tmp_path)
    run(full, "import", shared / "data/traces/tau2-retail-gpt-4.1.jsonl.gz", cwd=tmp_path)
    counted = run(full, "query", "SELECT count() AS n FROM traces", "--format", "json", cwd=tmp_path)
    assert json.loads(counted) == [{"n": 27}]
    installed = next(tmp_path.glob("env/lib/*/site-packages/execproof"))
    for source in (ROOT / "audit/dashboard/static").rglob("*.*"):
        assert (installed / source.relative_to(ROOT)).exists()
    assert (installed / "py.typed").exists()

    demo = tmp_path / ".execproof-demo"
    assert "Verified" in run(base, "verify", demo / "proof.json", "--trust", demo / "trust.json", cwd=auditor)
    run(base, "verify", demo / "forged.json", "--trust", demo / "trust.json", cwd=auditor, code=1)
    assert "demo" in run(base, "--help", cwd=auditor)
    assert "'server'" in run(base, "demo", cwd=auditor, code=2)


def test_the_demo_runs_when_installed_from_a_git_url(tmp_path):
    command = install(tmp_path, f"execproof[server] @ git+{ROOT.as_uri()}")
    assert "The check fails" in run(command, "demo", cwd=tmp_path)
