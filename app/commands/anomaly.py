"""`execproof anomaly`: learning each agent's habits, so that workers can flag departures from them."""

from typing import TYPE_CHECKING, Annotated

import typer

from execproof.schemas.errors import InputError

if TYPE_CHECKING:
    from execproof.streams.anomaly import ModelFile

app = typer.Typer(
    no_args_is_help=True, help="Learn each agent's habits, and flag loops, bursts and new orders."
)


@app.command()
def train(
    days: Annotated[
        float | None, typer.Option(min=0.001, max=36_500, help="Learn from the last days only.")
    ] = None,
    traces: Annotated[int, typer.Option(min=30, help="The most traces to read for each agent.")] = 20_000,
) -> None:
    """Learn from the stored calls. Traces that arrive from now on are scored.

    Example: execproof anomaly train --days 30
    """
    from execproof.schemas.settings import load_settings
    from execproof.streams import anomaly_training as training
    from execproof.streams.access import open_store
    from execproof.streams.anomaly import ModelFile

    settings = load_settings()
    typer.echo("Reading the stored calls...", err=True)
    with open_store(settings) as store:
        model, too_few = training.train(training.stored_calls(store, traces, days))
    needed = f"{training.MIN_TRACES} traces with tool calls"
    for agent, count in sorted(too_few.items()):
        typer.echo(f"Skipped {agent!r}: it has {count} of the {needed} that are needed.", err=True)
    if not model.agents:
        raise InputError(f"no agent has {needed} yet; record or import more, then train again")
    models = ModelFile(settings.home)
    models.save(model)
    _describe(models)


@app.command()
def show() -> None:
    """Summarise the model in use.

    Example: execproof anomaly show
    """
    models = _models()
    models.load()
    _describe(models)


@app.command()
def off() -> None:
    """Stop scoring. Past findings and the models that they cite stay.

    Example: execproof anomaly off
    """
    _models().path.unlink(missing_ok=True)
    typer.echo("Anomaly detection is off.")


def _models() -> "ModelFile":
    from execproof.schemas.settings import load_settings
    from execproof.streams.anomaly import ModelFile

    return ModelFile(load_settings().home)


def _describe(models: "ModelFile") -> None:
    if models.model is None:
        typer.echo("No model. Make one with `execproof anomaly train`.")
        return
    typer.echo(f"Model {models.digest[:12]} in {models.path}")
    for agent, habits in sorted(models.model.agents.items()):
        rate = f" and {habits.calls_a_minute} a minute" if habits.calls_a_minute else ""
        typer.echo(
            f"  {agent!r}: {habits.traces:,} traces, {len(habits.tools)} tools; a median of "
            f"{habits.median_calls} calls, up to {habits.calls} a trace{rate}; "
            f"places where order is checked: {len(habits.after)}"
        )
