import asyncio
import gc
import os
import time

import numpy as np
import pytest

import ringtable as rt
from ringtable.collectives.joining import join_group
from tests.collectives.pool import TINY_STAGE, outcomes, run
from tests.support import DEADLINE


def chain_of_calls(group):
    x = np.full(1000, group.rank, np.int64)
    requests = [group.allreduce_async(x, op="max")]
    # More than the lane has slots, and each depends on the one before.
    counters = np.ones((301, 5), np.int64)
    requests += [group.allreduce_async(counters[i], op="min", out=counters[i + 1]) for i in range(300)]
    requests.append(group.allreduce_async(x))
    group.allreduce(x)
    assert all(request.done() for request in requests)
    assert requests[0].wait() is x
    return x


@pytest.mark.parametrize("size", [1, 2, 5])
def test_requests_and_synchronous_calls_run_in_the_order_of_issue(size):
    for x in run(size, chain_of_calls, stage_bytes=TINY_STAGE):
        assert x.tolist() == [(size - 1) * size * size] * 1000


def overlapping_after_pending(group):
    x = np.arange(9.0)
    time.sleep(0.02 * group.rank)
    group.allreduce_async(x)
    return group.allreduce_async(x[:-1], out=x[1:]).wait(DEADLINE).tolist()


def test_an_overlapping_out_sees_what_earlier_requests_wrote():
    assert run(2, overlapping_after_pending) == [[4.0 * i for i in range(8)]] * 2


def pending_until_the_peer_comes(group):
    side = group.split(0)
    x = np.ones((6, 4), np.float32)[:, ::2]
    if group.rank == 0:
        request = group.allreduce_async(x)
        group.allreduce_async(np.ones(100_000))  # its handle and its array are dropped
        x.shape = (6, 2, 1)
        gc.collect()
        with pytest.raises(rt.Timeout):
            request.wait(0.01)
        assert not request.cancel() and not request.done()
        side.barrier()
        return request.wait(DEADLINE).sum()
    side.barrier()
    return group.allreduce(x).sum(), group.allreduce(np.ones(100_000)).sum()


def test_a_request_stays_pending_and_keeps_its_arrays_until_the_peer_comes():
    assert run(2, pending_until_the_peer_comes) == [24, (24, 200_000)]


def awaited(group):
    async def reduce():
        return await group.allreduce_async(np.ones(3))

    return asyncio.run(reduce()).tolist()


def test_a_request_can_be_awaited():
    assert run(3, awaited) == [[3, 3, 3]] * 3


def one_rank_is_wrong(group, wrong):
    return group.allreduce_async(wrong if group.rank == 1 else np.ones(4)).wait(DEADLINE)


@pytest.mark.parametrize(("wrong", "own_error"), [(np.ones(5), rt.CollectiveMismatch), ("text", TypeError)])
def test_a_wrong_argument_fails_every_rank_and_leaves_the_group_usable(wrong, own_error):
    assert [type(error) for error in outcomes(2, one_rank_is_wrong, wrong)] == [rt.CollectiveMismatch, own_error]
    assert run(2, awaited) == [[2, 2, 2]] * 2


def join_and_die(job):
    join_group(job, "pair", 1, 2, DEADLINE)
    os._exit(0)


def test_a_death_fails_every_pending_request(job, children):
    children.start(join_and_die, job)
    group = join_group(job, "pair", 0, 2, DEADLINE)
    for request in [group.allreduce_async(np.ones(4)) for _ in range(3)]:
        with pytest.raises(rt.PeerDied):
            request.wait(DEADLINE)


def join_and_exit_with_a_request_pending(job):
    join_group(job, "pair", 1, 2, DEADLINE).allreduce_async(np.ones(4)).release()


def test_a_pending_request_does_not_keep_its_process_from_exiting(job, children):
    child = children.start(join_and_exit_with_a_request_pending, job)
    group = join_group(job, "pair", 0, 2, DEADLINE)
    children.join(child)
    with pytest.raises(rt.PeerDied):
        group.barrier()
