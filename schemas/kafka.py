"""The one `kafka` setting, as configuration for confluent-kafka and for aiokafka.

It is `host:port,...`, or `kafka://` (or `kafkas://` for TLS) `[user:password@]host:port,...[?option=value]`.
Messages about it never repeat it, because it may hold a password.
"""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

import msgspec
from msgspec import Meta

from execproof.schemas.errors import InputError
from execproof.schemas.settings import Settings

_URL = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:(?P<user>[^:@/?]+):(?P<password>[^@?]+)@)?"
    r"(?P<servers>[^@/?]+)/?(?:\?(?P<options>[^@]*))?"
)
_SERVER = re.compile(r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>\d{1,5}))?")
_USES_TLS = {"kafka": False, "plaintext": False, "kafkas": True, "ssl": True, "sasl_ssl": True}
_MECHANISMS = ("SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN")
_FORM = "expected host:port,... or kafkas://user:password@host:port,... with the password percent-encoded"


class Options(msgspec.Struct, frozen=True):
    """What may follow the question mark."""

    sasl: str | None = None
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    partitions: Annotated[int, Meta(ge=1, le=1000)] = 4
    replication: Annotated[int, Meta(ge=1)] | None = None
    retention_days: Annotated[float, Meta(gt=0, le=36500)] = 7
    session_seconds: Annotated[float, Meta(ge=1, le=300)] = 15
    max_lag_seconds: Annotated[float, Meta(ge=1, le=1e9)] = 300


class Cluster:
    """Where the brokers are and how to sign in to them."""

    def __init__(self, setting: str) -> None:
        url = _URL.fullmatch(setting.strip())
        scheme = (url["scheme"] or "kafka").lower() if url else ""
        if not url or scheme not in _USES_TLS:
            raise InputError(f"the kafka setting: {_FORM}")
        self.tls = _USES_TLS[scheme]
        self.servers = [_server(text) for text in url["servers"].split(",") if text.strip()]
        self.user, self.password = unquote(url["user"] or ""), unquote(url["password"] or "")
        self.options = options = _options(url["options"] or "")
        self.mechanism = options.sasl or _MECHANISMS[0]
        faults = {
            _FORM: not self.servers,
            "ca, cert and key need kafkas://": not self.tls and (options.ca or options.cert or options.key),
            "cert and key go together": bool(options.cert) != bool(options.key),
            "sasl needs user:password@": not self.user and options.sasl,
            "sasl=PLAIN sends the password as it is, so it needs kafkas://": (
                options.sasl == "PLAIN" and not self.tls
            ),
        }
        for fault, found in faults.items():
            if found:
                raise InputError(f"the kafka setting: {fault}")

    @classmethod
    def of(cls, settings: Settings) -> "Cluster":
        if not settings.kafka:
            raise InputError("this needs Kafka: set EXECPROOF_KAFKA, or `kafka` in execproof.toml")
        return cls(settings.kafka)

    def __str__(self) -> str:
        return ",".join(self.servers)

    @property
    def retention_ms(self) -> int:
        return int(self.options.retention_days * 86_400_000)

    @property
    def protocol(self) -> str:
        return ("SASL_" if self.user else "") + ("SSL" if self.tls else "PLAINTEXT")

    def for_confluent(self) -> dict[str, Any]:
        """For a producer, consumer or admin client of confluent-kafka."""
        config: dict[str, Any] = {
            "bootstrap.servers": str(self),
            "security.protocol": self.protocol,
            "client.id": "execproof",
            "allow.auto.create.topics": False,  # the broker's defaults would let seals expire
            "enable.metrics.push": False,
            "reconnect.backoff.ms": 20,  # a new client waits half of this before it reaches a broker
            "log_level": 0,  # librdkafka writes to stderr, which belongs to the agent
        }
        if self.user:
            config["sasl.mechanism"] = self.mechanism
            config["sasl.username"], config["sasl.password"] = self.user, self.password
        if self.tls:
            files = {"ca": self.options.ca, "certificate": self.options.cert, "key": self.options.key}
            config["ssl.ca.location"] = "probe"
            config |= {f"ssl.{name}.location": path for name, path in files.items() if path}
        return config

    def for_aiokafka(self) -> dict[str, Any]:
        """Keyword arguments for a producer or consumer of aiokafka."""
        config: dict[str, Any] = {"bootstrap_servers": self.servers, "security_protocol": self.protocol}
        if self.user:
            config["sasl_mechanism"] = self.mechanism
            config["sasl_plain_username"], config["sasl_plain_password"] = self.user, self.password
        if self.tls:
            config["ssl_context"] = context = ssl.create_default_context(cafile=self.options.ca)
            if self.options.cert:
                context.load_cert_chain(self.options.cert, self.options.key)
        return config


def _server(text: str) -> str:
    server = _SERVER.fullmatch(text.strip())
    if not server or not 0 < int(server["port"] or 9092) < 65536:
        raise InputError(f"the kafka setting: {_FORM}")
    return f"{server['host']}:{server['port'] or 9092}"


def _options(query: str) -> Options:
    types = {field.name: field.type for field in msgspec.structs.fields(Options)}
    given = {name.lower(): text for name, text in parse_qsl(query, keep_blank_values=True)}
    values = {}
    for name, text in given.items():
        try:
            if name not in types:
                raise ValueError(f"unknown option; known: {', '.join(types)}")
            values[name] = msgspec.convert(_typed(name, text), types[name], strict=False)
        except (ValueError, OSError) as error:
            raise InputError(f"the kafka setting: {name}: {error}") from None
    return Options(**values)


def _typed(name: str, text: str) -> str | float:
    if name == "sasl":
        if text.upper() not in _MECHANISMS:
            raise ValueError(f"expected one of {', '.join(_MECHANISMS)}")
        return text.upper()
    if name in ("ca", "cert", "key"):
        if not Path(text).is_file():
            raise ValueError("there is no such file")
        return text
    try:
        return float(text)  # which also reads `.5` and `07`, unlike msgspec
    except ValueError:
        raise ValueError("expected a number") from None
