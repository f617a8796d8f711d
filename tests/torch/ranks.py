"""Fresh ranks for every test, forked from one process that has imported torch."""

import atexit
import functools
import multiprocessing
import os
import secrets
import tempfile
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import ringtable as rt
import ringtable.torch
from tests.support import DEADLINE, context


def _be_rank(connection, folder, rank, jobs, timeout, function, args):
    warnings.simplefilter("error")
    try:
        if jobs[rank]:
            os.environ["RINGTABLE_JOB"] = jobs[rank]
        limit = timedelta(seconds=timeout)
        dist.init_process_group("ringtable", f"file://{folder}/store", limit, len(jobs), rank)
        connection.send(function(rt.init(), *args))
    except BaseException:
        connection.send(AssertionError(f"rank {rank}: {traceback.format_exc()}"))


def _launch(hosts, timeout, function, args):
    fork, job = multiprocessing.get_context("fork"), secrets.token_hex(6)
    jobs = [host and f"{job}-{host}" for host in hosts]
    with tempfile.TemporaryDirectory() as folder:
        ranks = []
        for rank in range(len(jobs)):
            ours, theirs = fork.Pipe()
            process = fork.Process(target=_be_rank, args=(theirs, folder, rank, jobs, timeout, function, args))
            process.start()
            theirs.close()
            ranks.append((process, ours))
        return [_outcome(*rank) for rank in ranks]


def _outcome(process, connection):
    try:
        result = connection.recv() if connection.poll(DEADLINE / 2) else AssertionError("a rank hangs")
    except EOFError:
        result = None
    process.join(0 if isinstance(result, AssertionError) else DEADLINE)
    process.kill()
    process.join()
    return result if isinstance(result, AssertionError) or process.exitcode == 0 else f"exit {process.exitcode}"


def _serve(connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much
    while request := connection.recv():
        connection.send(_launch(*request))


@functools.cache
def _server():
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs,)).start()
    atexit.register(ours.send, None)
    return ours


def outcomes(hosts, function, *args, timeout=DEADLINE / 3):
    """What `function(group, *args)` returns on each rank, or "exit CODE", once all have joined the backend.

    `hosts` is a number of ranks that have no job yet, as under torch's spawn, or a letter for each rank's host.
    """
    _server().send(([None] * hosts if isinstance(hosts, int) else hosts, timeout, function, args))
    assert _server().poll(2 * DEADLINE)
    results = _server().recv()
    if errors := [result for result in results if isinstance(result, AssertionError)]:
        raise ExceptionGroup("ranks failed", errors)
    return results


def run(hosts, function, *args, **options):
    results = outcomes(hosts, function, *args, **options)
    assert not [result for result in results if isinstance(result, str) and result.startswith("exit")], results
    return results
