"""A survey as text, for `ls` and `top`."""

from collections.abc import Iterator, Sequence

from ringtable.cli._survey import Facts
from ringtable.shm.errors import format_bytes


def printable(name: str) -> str:
    """A user's name for something, which must not be able to steer the terminal."""
    return name if name.isprintable() else repr(name)


def render(jobs: list[Facts]) -> str:
    return "\n\n".join("\n".join(_job_lines(job)) for job in jobs) or "No jobs."


def _job_lines(job: Facts) -> Iterator[str]:
    state = "live" if job["live"] else "held by no process; `ringtable clean` removes it"
    pids = f", pids {_numbers(job['pids'])}" if job["pids"] else ""
    yield f"Job {printable(job['name'])}: {format_bytes(job['bytes'])}, {state}{pids}"
    yield from columns([_table_row(table) for table in job["tables"]])
    for group in job["groups"]:
        yield from columns([_rank_row(group, rank) for rank in group["ranks"]])
    others = [(kind, thing) for kind in ("array", "queue") for thing in job[f"{kind}s"]]
    yield from columns(
        [{"OTHER": thing["name"], "KIND": kind, "MEMORY": format_bytes(thing["bytes"])} for kind, thing in others]
    )


def _table_row(table: Facts) -> Facts:
    row = {
        "TABLE": table["name"],
        "KEYS": "hashed" if table["hashed"] else "fixed",
        "ROWS": f"{table['rows']:,}",
        "DIM": table["dim"] or "",
        "MEMORY": format_bytes(table["bytes"]),
        "VERSION": f"{table['version']:,}",
    }
    rates = [counter for counter in ("lookups", "updates") if f"{counter}_per_s" in table]
    return row | {f"{counter.upper()}/S": f"{table[f'{counter}_per_s']:,.0f}" for counter in rates}


def _rank_row(group: Facts, rank: Facts) -> Facts:
    if rank["pid"] is None:
        state = "has not joined"
    elif not rank["alive"]:
        state = "ended"
    elif rank["waiting_for"]:
        state = f"in {rank['waiting_in']}, waits for rank {_numbers(rank['waiting_for'])}"
    else:
        state = f"in {rank['waiting_in']}" if rank["waiting_in"] else "running"
    return {
        "GROUP": group["name"][:14],
        "RANK": rank["rank"],
        "PID": rank["pid"] or "",
        "CALLS": f"{rank['calls']:,}",
        "STATE": state,
    }


def _numbers(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))


def columns(rows: list[Facts]) -> Iterator[str]:
    if rows:
        lines = [list(rows[0]), *([printable(str(cell)) for cell in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            yield "  " + "  ".join(map(str.ljust, line, widths)).rstrip()
