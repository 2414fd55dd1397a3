"""Schema ids from a Confluent-compatible registry, if one is set."""

from urllib.parse import parse_qsl, unquote, urlsplit

from execproof.schemas.errors import InputError, Unavailable
from execproof.schemas.settings import Settings
from execproof.schemas.wire import schema_text

SCHEMA_OF_TOPIC = {"events": "run", "seals": "entry", "violations": "violation", "rejected": "rejection"}
_TLS_OPTIONS = {"ca": "ssl.ca.location", "cert": "ssl.certificate.location", "key": "ssl.key.location"}


def schema_id(settings: Settings, name: str) -> int | None:
    """The id of a topic's schema under the subject `<topic>-value`, registering it if it is new."""
    if not settings.schema_registry:
        return None
    try:
        from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
        from confluent_kafka.schema_registry.error import SchemaRegistryError
    except ImportError:
        raise InputError("the schema_registry setting needs the extra `registry`") from None

    config = _client_config(settings.schema_registry)
    subject, schema = f"{settings.topic(name)}-value", Schema(schema_text(SCHEMA_OF_TOPIC[name]), "AVRO")
    try:
        with SchemaRegistryClient(config | {"timeout": 10, "max.retries": 0}) as client:
            try:  # looking first lets agents work with read access only
                return int(client.lookup_schema(subject, schema).schema_id)
            except SchemaRegistryError as error:
                if error.http_status_code != 404:
                    raise
            return int(client.register_schema(subject, schema))
    except Exception as error:  # the client lets out the errors of whichever HTTP library it found
        raise Unavailable(f"schema registry at {config['url']}, subject {subject}: {error}") from None


def _client_config(setting: str) -> dict[str, str]:
    url = urlsplit(setting)
    options = dict(parse_qsl(url.query))
    if url.scheme not in ("http", "https") or not options.keys() <= _TLS_OPTIONS.keys():
        raise InputError(
            "the schema_registry setting: expected https://[user:password@]host[?ca=&cert=&key=]"
        )
    config = {"url": url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()}
    if url.username:
        config["basic.auth.user.info"] = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return config | {_TLS_OPTIONS[name]: path for name, path in options.items()}
