"""`execproof anomaly`: learning each agent's habits, so that workers can flag departures from them."""

from typing import TYPE_CHECKING

import click

from execproof.commands import options
from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.streams.anomaly import ModelFile

app = options.Commands("anomaly", help="Learn each agent's habits, and flag loops, bursts and new orders.")


@app.command()
@click.option(
    "--days", type=click.FloatRange(0.001, 36_500), metavar="N", help="Learn from the last days only."
)
@click.option(
    "--traces",
    type=click.IntRange(min=30),
    metavar="N",
    default=20_000,
    help="The most traces to read for each agent.",
)
def train(days: float | None, traces: int) -> None:
    """Learn from the stored calls. Traces that arrive from now on are scored.

    \b
    Example: execproof anomaly train --days 30
    """
    from execproof.schemas.settings import load_settings
    from execproof.streams import anomaly_training as training
    from execproof.streams.access import open_store
    from execproof.streams.anomaly import ModelFile

    settings = load_settings()
    click.echo("Reading the stored calls...", err=True)
    with open_store(settings) as store:
        model, too_few = training.train(training.stored_calls(store, traces, days))
    needed = f"{training.MIN_TRACES} traces with tool calls"
    for agent, count in sorted(too_few.items()):
        click.echo(f"Skipped {agent!r}: it has {count} of the {needed} that are needed.", err=True)
    if not model.agents:
        raise InputError(f"no agent has {needed} yet; record or import more, then train again")
    models = ModelFile(settings.home)
    models.save(model)
    _describe(models)


@app.command()
def show() -> None:
    """Summarise the model in use.

    \b
    Example: execproof anomaly show
    """
    models = _models()
    models.load()
    _describe(models)


@app.command()
def off() -> None:
    """Stop scoring. Past findings and the models that they cite stay.

    \b
    Example: execproof anomaly off
    """
    _models().path.unlink(missing_ok=True)
    click.echo("Anomaly detection is off.")


def _models() -> "ModelFile":
    from execproof.schemas.settings import load_settings
    from execproof.streams.anomaly import ModelFile

    return ModelFile(load_settings().home)


def _describe(models: "ModelFile") -> None:
    if models.model is None:
        click.echo("No model. Make one with `execproof anomaly train`.")
        return
    click.echo(f"Model {models.digest[:12]} in {models.path}")
    for agent, habits in sorted(models.model.agents.items()):
        rate = f" and {habits.calls_a_minute} a minute" if habits.calls_a_minute else ""
        click.echo(
            f"  {agent!r}: {habits.traces:,} traces, {len(habits.tools)} tools; a median of "
            f"{habits.median_calls} calls, up to {habits.calls} a trace{rate}; "
            f"places where order is checked: {len(habits.after)}"
        )
