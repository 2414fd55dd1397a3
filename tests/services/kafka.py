"""One Apache Kafka broker in KRaft mode, or librdkafka's mock cluster where Java is missing."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import uuid
from base64 import urlsafe_b64encode
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from confluent_kafka import KafkaException, Producer
from filelock import FileLock
from platformdirs import user_cache_path

from services.certificates import CertificateAuthority
from services.processes import Process, free_ports

POM = Path(__file__).with_name("pom.xml")
JAVA = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
listeners=PLAINTEXT://127.0.0.1:{plain},SASL_SSL://127.0.0.1:{secure},CONTROLLER://127.0.0.1:{controller}
log.dirs={folder}/data
sasl.enabled.mechanisms=SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={scram} required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={scram} required;
ssl.keystore.type=PEM
ssl.keystore.location={folder}/keystore.pem
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
allow.everyone.if.no.acl.found=true
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=6000
log.cleaner.dedupe.buffer.size=4194304
log.index.size.max.bytes=262144
log.initial.task.delay.ms=0
log.retention.check.interval.ms=500
log.segment.delete.delay.ms=0
"""


def why_no_broker():
    """What this machine lacks to run Apache Kafka, or None."""
    if not shutil.which("java"):
        return "Java is not installed"
    banner = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if not version or int(version[1]) < 17:
        return "Java 17 or newer is not installed"
    if not _jar_folder().exists() and not shutil.which("mvn"):
        return "Maven is not installed"
    return None


def _jar_folder():
    return user_cache_path("execproof-tools") / f"kafka-{sha256(POM.read_bytes()).hexdigest()[:12]}"


def fetch_jars():
    folder = _jar_folder()
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            print(f"Fetching Apache Kafka into {folder}", file=sys.stderr)
            draft = folder.with_suffix(".part")
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", f"-DoutputDirectory={draft}"]
            _run(["mvn", "--batch-mode", "--quiet", "--file", POM, *goal])
            draft.rename(folder)
    return folder


def _run(command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}")


class Broker:
    """`address` is a plain listener; `secure_url` reaches the same broker through TLS and SCRAM."""

    real = True

    def __init__(self, folder):
        self.folder = folder
        plain, secure, controller = free_ports(3)
        self.port = plain
        self.address, self.secure_address = f"127.0.0.1:{plain}", f"127.0.0.1:{secure}"
        root = CertificateAuthority(folder)
        self.ca, self.user, self.password = root.certificate, "execproof", secrets.token_hex(8) + "@/"
        credentials = f"{self.user}:{quote(self.password, safe='')}"
        self.secure_url = f"kafkas://{credentials}@{self.secure_address}?ca={quote(str(self.ca))}"
        certificate, key = root.issue("broker")
        (folder / "keystore.pem").write_text(key.read_text() + certificate.read_text())
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule"
        self.config = folder / "server.properties"
        self.config.write_text(
            PROPERTIES.format(folder=folder, plain=plain, secure=secure, controller=controller, scram=scram)
        )
        self.java = [*JAVA, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{fetch_jars()}/*"]
        self.process = Process([*self.java, "kafka.Kafka", self.config], folder / "broker.log")

    def __enter__(self):
        cluster_id = urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        account = f"[name={self.user},password={self.password}]"
        options = [f"--cluster-id={cluster_id}", f"--config={self.config}"]
        options += [f"--add-scram=SCRAM-SHA-{bits}={account}" for bits in (256, 512)]
        _run([*self.java, "kafka.tools.StorageTool", "format", *options])
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def start(self):
        self.process.start().wait_for_port(self.port)
        client = Producer({"bootstrap.servers": self.address, "log_level": 0})

        def serving():
            try:
                return client.list_topics(timeout=1).brokers
            except KafkaException:
                return False

        self.process.wait_until(serving, "Kafka served")

    def kill(self):
        self.process.kill()

    def __exit__(self, *_):
        self.kill()


class MockBroker:
    """Speaks Kafka's wire protocol, keeps a few MB a partition, and has no TLS or topic settings."""

    real = False

    def __enter__(self):
        self._host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = self._host.list_topics(timeout=30).brokers.values()
        self.address = f"{broker.host}:{broker.port}"
        return self

    def __exit__(self, *_):
        del self._host


def mock_notice():
    lack = why_no_broker()
    return lack and f"{lack}, so librdkafka's mock cluster stands in for Apache Kafka"


def best_broker(folder):
    lack = why_no_broker()
    if not lack:
        return Broker(folder)
    if os.environ.get("CI", "").lower() in ("true", "1"):
        raise RuntimeError(f"CI needs Apache Kafka, but {lack}")
    print(f"notice: {mock_notice()}", file=sys.stderr)
    return MockBroker()
