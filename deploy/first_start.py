"""Prepare the volumes of docker-compose.yml. Running it again changes nothing.

python first_start.py VOLUMES KAFKA_HOST:PORT CLICKHOUSE_HOST:PORT
"""

import secrets
import sys
from pathlib import Path

from execproof.schemas.files import write_whole
from execproof.schemas.keys import Keyring


def password(volume: Path) -> str:
    file = volume / "password"
    write_whole(file, secrets.token_hex(24).encode(), replace=False)
    file.chmod(0o644)  # the server runs as another user; no other service mounts this volume
    return file.read_text()


def main(volumes: Path, kafka: str, clickhouse: str) -> None:
    shared = f'kafka = "kafka://execproof:{password(volumes / "kafka")}@{kafka}"\n'
    store = f'clickhouse = "http://execproof:{password(volumes / "clickhouse")}@{clickhouse}"\n'
    state = 'state = "/data/.execproof/state/state.db"\n'
    write_whole(volumes / "worker" / "execproof.toml", (shared + store).encode(), replace=False)
    write_whole(volumes / "agent" / "execproof.toml", (shared + state).encode(), replace=False)
    worker, agent = (Keyring(volumes / name / ".execproof") for name in ("worker", "agent"))
    if not worker.folder.exists():
        worker.enroll(agent.writer_key().public)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
