"""`ringtable clean`."""

import json

import click

from ringtable.cli._listing import printable
from ringtable.cli._survey import bytes_held, survey
from ringtable.shm import names
from ringtable.shm.errors import format_bytes
from ringtable.shm.job import remove_stale_jobs


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(as_json: bool) -> None:
    """Remove this user's jobs that no live process holds."""
    sizes = {prefix: bytes_held(prefix) for prefix in names.job_prefixes()}
    known = {names.job_prefix(job["name"]): job["name"] for job in survey()}  # a damaged job goes by its files' name
    removed = [{"name": known.get(prefix, prefix), "bytes": sizes.get(prefix, 0)} for prefix in remove_stale_jobs()]
    lines = [f"Removed job {printable(job['name'])}: {format_bytes(job['bytes'])}." for job in removed]
    click.echo(json.dumps({"removed": removed}) if as_json else "\n".join(lines) or "Nothing to remove.")
