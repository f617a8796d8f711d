"""Worker processes that last for the whole test run, and form groups of any size."""

import atexit
import functools
import secrets

from ringtable.collectives.joining import join_group
from tests.support import DEADLINE, context

MOST_RANKS = 8
TINY_STAGE = 512  # makes short arrays take many steps


def _serve(connection, job, rank):
    groups = {}
    while request := connection.recv():
        size, stage_bytes, function, args = request
        try:
            key = f"{size}-{stage_bytes}"
            if key not in groups:
                groups[key] = join_group(job, key, rank, size, DEADLINE, stage_bytes=stage_bytes)
            connection.send(function(groups[key], *args))
        except BaseException as error:
            connection.send(error)


@functools.cache
def _connections():
    job, connections = f"pool-{secrets.token_hex(6)}", []
    for rank in range(MOST_RANKS):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, job, rank))
        process.start()
        atexit.register(ours.send, None)
        connections.append(ours)
    return connections


def outcomes(size, function, *args, stage_bytes=None):
    """What `function(group, *args)` returns or raises on each rank."""
    connections = _connections()[:size]
    for connection in connections:
        connection.send((size, stage_bytes, function, args))
    results = []
    for connection in connections:
        assert connection.poll(DEADLINE + 5), "a rank did not answer"
        results.append(connection.recv())
    return results


def run(size, function, *args, stage_bytes=None):
    """What `function(group, *args)` returns on each rank."""
    results = outcomes(size, function, *args, stage_bytes=stage_bytes)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise BaseExceptionGroup("ranks failed", errors)
    return results
