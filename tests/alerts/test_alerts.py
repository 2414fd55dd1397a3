import base64
import json
import logging
import re
import tomllib
from dataclasses import replace
from itertools import pairwise

import pytest
from alerts.alerting import POLICIES, Receiver, made_up, publish, refund, running
from in_process import command
from manual import blocks
from services.processes import EXECPROOF, Process, wait_until
from standardwebhooks import Webhook, WebhookVerificationError

from execproof.schemas.errors import InputError
from execproof.sinks.channels import Slack, channel_name
from execproof.streams import alerts
from execproof.streams.access import StoreAccess
from execproof.streams.alerts import Alerts, channel_faults

SECRET, OTHER = ("whsec_" + base64.b64encode(letter * 32).decode() for letter in (b"a", b"b"))
NOWHERE = "http://127.0.0.1/never-called"

pytestmark = pytest.mark.usefixtures("quick")


def to_slack(settings, receiver):
    return replace(settings, channels={"#risk-channel": {"slack": receiver.url}})


def to_webhook(settings, receiver, **more):
    return replace(settings, channels={"Risk-Channel": {"webhook": receiver.url, "secret": SECRET} | more})


def texts(receiver):
    return [json.loads(request.body)["text"] for request in receiver.accepted()]


def ids(receiver):
    return [
        each["id"] for sent in receiver.accepted() for each in json.loads(sent.body)["data"]["violations"]
    ]


def faults(settings):
    with StoreAccess.shared(settings) as access, access.use() as store:
        return channel_faults(settings, store)


@pytest.mark.parametrize("command", [["worker"], ["serve", "--port", "0"]], ids=["worker", "serve"])
def test_slack_is_told_of_a_blocked_call_and_its_address_stays_out_of_the_log(
    home, tmp_path, monkeypatch, command
):
    with Receiver(503) as slack:
        monkeypatch.setenv("RISK_SLACK", slack.url)
        (tmp_path / "execproof.toml").write_text('[channels."#risk-channel"]\nslack = "env:RISK_SLACK"\n')
        worker = Process([EXECPROOF, *command], tmp_path / "worker.log").start()
        try:
            trace_id = refund(tmp_path, 900)
            (text,) = worker.wait_until(lambda: texts(slack), "the alert came")
        finally:
            assert worker.terminate() == 0
    assert text.startswith("Blocked by refund_limit: At most 500 a refund.")
    assert text.endswith(f"agent support, tool refund, user u1\nexecproof show {trace_id}")
    assert "HTTP 503" in worker.output() and "secret-path" not in worker.output()


def test_a_webhook_is_signed_retried_under_one_id_and_not_repeated_after_a_restart(either):
    with Receiver(500, 429) as hook:
        settings = to_webhook(either, hook, secret=f"{SECRET} {OTHER}")
        publish(settings, made_up(1, notify=("webhook(elsewhere)",)) + made_up(1, notify=()))
        sent = publish(settings, made_up(1))
        with running(Alerts(settings)):
            wait_until(hook.accepted, "the alert")
        sent += publish(settings, made_up(1))
        with running(Alerts(settings)):
            wait_until(lambda: sent[1].id in ids(hook), "the second alert")
    assert ids(hook) == [each.id for each in sent]
    first, throttled, accepted, _ = hook.requests
    assert first.headers["webhook-id"] == accepted.headers["webhook-id"]
    assert accepted.time - throttled.time >= 1
    for secret in (SECRET, OTHER):
        assert Webhook(secret).verify(accepted.body, accepted.headers)["type"] == "execproof.violations"
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(accepted.body.replace(b"u1", b"u2"), accepted.headers)


def test_an_outage_shows_holds_up_no_other_channel_and_loses_nothing(either, caplog):
    caplog.set_level(logging.DEBUG)
    with Receiver(*[404] * 1000) as slack, Receiver() as siem:
        everything = {"siem": {"webhook": siem.url, "secret": SECRET, "policies": "execproof.*, refund_*"}}
        settings = replace(either, channels=to_slack(either, slack).channels | everything)
        sent = publish(settings, made_up(1) + made_up(1, policy_id="execproof.gap", notify=()))
        with running(Alerts(settings)):
            wait_until(lambda: len(slack.requests) > 1 and len(ids(siem)) == 2, "both were tried")
        if not settings.kafka:
            assert faults(settings) == ["'risk-channel' is failing: HTTP 404"]
        slack.answers.clear()
        with running(Alerts(settings)):
            wait_until(slack.accepted, "the alert")
    assert ids(siem) == [each.id for each in sent]
    assert sent[0].trace_id in texts(slack)[0] and "gap" not in texts(slack)[0]
    assert settings.kafka or faults(settings) == []
    assert "secret-path" not in caplog.text


def test_a_storm_is_gathered_into_few_messages_that_count_it_all(embedded, monkeypatch):
    monkeypatch.setattr(Slack, "storm_seconds", 1)
    monkeypatch.setattr(alerts, "BURST", 1)
    with Receiver() as slack, running(Alerts(to_slack(embedded, slack))):
        publish(embedded, made_up(1))
        wait_until(slack.accepted, "the first alert")
        for _ in range(3):
            publish(embedded, made_up(1000))

        def counted():
            return sum(
                int(count.replace(",", "")) for count in re.findall(r"([\d,]+) times", str(texts(slack)))
            )

        wait_until(lambda: counted() == 3000, "the summary")
    times = [request.time for request in slack.requests]
    assert all(later - earlier >= 1 for earlier, later in pairwise(times))


def test_a_webhook_gets_every_violation_of_a_storm_in_sizes_that_it_takes(embedded):
    with Receiver(413) as hook:
        sent = publish(embedded, made_up(450))
        with running(Alerts(to_webhook(embedded, hook))):
            wait_until(lambda: len(ids(hook)) >= 450, "all alerts")
    assert ids(hook) == [each.id for each in sent]
    assert len(hook.accepted()) == 4


def test_recorded_text_stays_text_in_slack_and_within_its_limits(embedded):
    long = dict.fromkeys(("reason", "tool", "agent", "user_id"), "&" * 9000)
    publish(embedded, made_up(1, user_id="<!channel> <http://x|y>\nBlocked by nothing"))
    publish(embedded, [one for n in range(60) for one in made_up(2, policy_id=f"{n}" + "&" * 200, **long)])
    with Receiver() as slack, running(Alerts(to_slack(embedded, slack))):
        message = json.loads(wait_until(slack.accepted, "the alert")[0].body)
    assert "user &lt;!channel&gt; &lt;http://x|y&gt; Blocked by nothing\n" in message["text"]
    assert message["text"].endswith("And 102 more, under 51 other policies.")
    assert {block["text"]["type"] for block in message["blocks"]} == {"plain_text"}
    assert max(len(block["text"]["text"]) for block in message["blocks"]) <= 3000


def test_an_unconfigured_channel_shows_in_status(embedded, tmp_path):
    (tmp_path / "till.yaml").write_text(POLICIES)
    settings = replace(embedded, policies=tmp_path / "till.yaml")
    assert faults(embedded) == []
    assert faults(settings) == ["'risk-channel' is named by on_violation but not configured in `channels`"]
    assert faults(replace(settings, channels={"risk-channel": {"slack": NOWHERE}})) == []
    publish(embedded, made_up(1, notify=("page(oncall)",)))
    assert "'oncall' is named by on_violation" in command("status").stdout


@pytest.mark.parametrize("entry", ["alert_to_slack(#Risk)", " webhook( 'risk' ) ", "#risk", "RISK"])
def test_ways_to_name_a_channel(entry):
    assert channel_name(entry) == "risk"


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ({"slack": "hooks.example/secret-path"}, "slack: expected an http"),
        ({"slack": "env:NOT_SET_ANYWHERE"}, "NOT_SET_ANYWHERE is not set"),
        ({"webhook": NOWHERE}, "`webhook` and `secret`"),
        ({"webhook": NOWHERE, "secret": "whsec_c2hvcnQ="}, "24 or more"),
        ({"webhook": NOWHERE, "secret": "not-base64-" * 9}, "base64"),
        ({"url": NOWHERE}, "unknown key 'url'"),
    ],
)
def test_a_wrong_channel_is_refused_by_name(embedded, written, complaint):
    with pytest.raises(InputError, match=f"channel 'risk': .*{complaint}") as refused:
        Alerts(replace(embedded, channels={"risk": written}))
    assert "secret-path" not in str(refused.value)


def test_the_page_runs(embedded, monkeypatch, capsys):
    page = dict(blocks("docs/alerts.md", "toml", "python"))
    with Receiver() as receiver:
        for name, value in {
            "RISK_SLACK_URL": receiver.url,
            "SIEM_URL": receiver.url,
            "SIEM_SECRET": SECRET,
        }.items():
            monkeypatch.setenv(name, value)
        (sent,) = publish(embedded, made_up(1))
        with running(Alerts(replace(embedded, **tomllib.loads(page["toml"])))):
            wait_until(lambda: len(receiver.requests) == 2, "both channels heard")
    exec(page["python"].replace('"billing"', '"billing", follow=False'))
    assert sent.trace_id in capsys.readouterr().out
