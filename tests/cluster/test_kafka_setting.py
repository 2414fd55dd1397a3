import pytest

from execproof.schemas.errors import InputError
from execproof.schemas.kafka import Cluster


@pytest.mark.parametrize(
    ("setting", "servers", "protocol"),
    [
        ("a:1", ["a:1"], "PLAINTEXT"),
        (" a:1, b:2, \n", ["a:1", "b:2"], "PLAINTEXT"),
        ("PLAINTEXT://a", ["a:9092"], "PLAINTEXT"),
        ("[::1]:9094", ["[::1]:9094"], "PLAINTEXT"),
        ("kafkas://a:1,b:2/", ["a:1", "b:2"], "SSL"),
        ("kafka://u:p@a:1", ["a:1"], "SASL_PLAINTEXT"),
        ("kafkas://u:p@a:1?sasl=plain", ["a:1"], "SASL_SSL"),
    ],
)
def test_both_clients_get_the_same_brokers_and_protocol(setting, servers, protocol):
    confluent, aiokafka = Cluster(setting).for_confluent(), Cluster(setting).for_aiokafka()
    assert confluent["bootstrap.servers"].split(",") == aiokafka["bootstrap_servers"] == servers
    assert confluent["security.protocol"] == aiokafka["security_protocol"] == protocol


def test_numbers_are_read_as_people_write_them():
    options = Cluster("a:1?Partitions=08&retention_days=.5").options
    assert (options.partitions, options.retention_days) == (8, 0.5)
    assert isinstance(options.partitions, int)


def test_a_password_is_percent_decoded_and_never_shown():
    cluster = Cluster("kafkas://me:s%40cr+t/:@a:1")
    assert cluster.for_confluent()["sasl.password"] == "s@cr+t/:"
    assert cluster.for_aiokafka()["sasl_plain_password"] == "s@cr+t/:"
    assert str(cluster) == "a:1"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("http://me:hunter2@a:1", "expected host:port"),
        ("kafka://me:hunter2@@a:1", "percent-encoded"),
        ("kafka://me:1?hunter2@a:1", "percent-encoded"),
        ("kafka://me:hunter2", "expected host:port"),
        ("a:70000", "expected host:port"),
        (",", "expected host:port"),
        ("kafka://me:hunter2@a:1?sasl=PLAIN", "needs kafkas://"),
        ("kafkas://a:1?sasl=PLAIN", "needs user:password@"),
        ("kafkas://me:hunter2@a:1?partition=3", "partition: unknown option; known: .*partitions"),
        ("kafkas://a:1?ca=/no/such/file", "ca: there is no such file"),
        (f"kafka://a:1?ca={__file__}", "need kafkas://"),
        (f"kafkas://a:1?cert={__file__}", "go together"),
        ("a:1?retention_days=0", "retention_days: Expected `float` > 0"),
        ("a:1?retention_days=nan", "retention_days: Expected `float`"),
        ("a:1?partitions=2.5", "partitions: Expected `int`"),
        ("a:1?partitions=hunter2", "partitions: expected a number"),
        ("kafka://me:p@a:1?sasl=hunter2", "sasl: expected one of SCRAM-SHA-512"),
    ],
)
def test_a_wrong_setting_is_named_without_its_password(setting, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        Cluster(setting)
    assert "hunter2" not in str(refusal.value)
