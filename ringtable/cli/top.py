"""`ringtable top`."""

import itertools
import json
import sys
import time
from collections.abc import Iterator

import click

from ringtable.cli._listing import render
from ringtable.cli._survey import Facts, survey


def _frames(job: str | None, interval: float) -> Iterator[list[Facts]]:
    jobs, then = survey(job), time.monotonic()
    while True:
        earlier = {(job["name"], table["name"]): table for job in jobs for table in job["tables"]}
        time.sleep(interval)
        jobs, now = survey(job), time.monotonic()
        for owner in jobs:
            for table, counter in itertools.product(owner["tables"], ("lookups", "updates")):
                before = earlier.get((owner["name"], table["name"]), table)[counter]
                table[f"{counter}_per_s"] = max(0, table[counter] - before) / (now - then)  # it may be a new table
        then = now
        yield jobs


@click.command()
@click.option("--job", metavar="NAME", help="Show this job alone.")
@click.option("--interval", type=click.FloatRange(0.05, 3600), default=1.0, help="Seconds between frames.")
@click.option(
    "--count",
    type=click.IntRange(min=1),
    help="Frames to show.  [default: until Ctrl-C on a terminal, or else one]",
)
@click.option("--json", "as_json", is_flag=True, help="Print each frame as one line of JSON.")
def command(job: str | None, interval: float, count: int | None, as_json: bool) -> None:
    """Show jobs live: ids looked up and updated a second, and who waits for whom."""
    live = sys.stdout.isatty() and not as_json
    for jobs in itertools.islice(_frames(job or None, interval), count or (None if live else 1)):
        if live:
            click.clear()
        click.echo(json.dumps({"jobs": jobs}) if as_json else render(jobs))
