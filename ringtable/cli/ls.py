"""`ringtable ls`."""

import json

import click

from ringtable.cli._listing import render
from ringtable.cli._survey import survey


@click.command()
@click.option("--job", metavar="NAME", help="Show this job alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(job: str | None, as_json: bool) -> None:
    """List this user's jobs, with their tables, memory and ranks."""
    jobs = survey(job or None)
    click.echo(json.dumps({"jobs": jobs}) if as_json else render(jobs))
