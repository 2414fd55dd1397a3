"""The package as users get it: built, and installed far from the checkout."""

import json
import subprocess
import sys

import httpx
import pytest
from dashboard_site import serving
from manual import ROOT

pytestmark = pytest.mark.peers


def run(*command, cwd, code=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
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


def test_the_wheel_passes_the_demo_import_and_dashboard_and_its_base_verifies(
    home, tmp_path, shared, monkeypatch
):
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
    monkeypatch.setenv("PATH", str(full.parent), prepend=":")
    with serving(home) as link, httpx.Client(base_url=link.partition("/signin")[0], timeout=60) as browser:
        assert "<script" in browser.get(link, follow_redirects=True).text
        assert browser.get("/api/violations").json()["violations"] == []

    demo = tmp_path / ".execproof-demo"
    assert "Verified" in run(base, "verify", demo / "proof.json", "--trust", demo / "trust.json", cwd=auditor)
    run(base, "verify", demo / "forged.json", "--trust", demo / "trust.json", cwd=auditor, code=1)
    assert "demo" in run(base, "--help", cwd=auditor)
    for words in (["demo"], ["serve"], ["anomaly", "train"]):
        assert "'server'" in run(base, *words, cwd=auditor, code=2)


def test_the_demo_runs_when_installed_from_a_git_url(home, tmp_path):
    command = install(tmp_path, f"execproof[server] @ git+{ROOT.as_uri()}")
    assert "The check fails" in run(command, "demo", cwd=tmp_path)
