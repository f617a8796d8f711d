import gc
import os
import signal
import time

import numpy as np
import pytest

import ringtable as rt
from tests.executor.models import EXIT, HANG, MEET, RAISE, WRONG_SHAPE, Obedient, fails_on_rank_one
from tests.support import DEADLINE, assert_next_start_removes, eventually, files_of, read_line, running


def pids_of(group):
    group.forward(np.zeros(2))
    return group.get_outputs().tolist()


def assert_nothing_is_left(job, pids):
    assert not any(map(running, pids))
    assert len(files_of(job)) == 1  # the job's own


@pytest.mark.parametrize("other", [0, MEET])
def test_an_error_in_the_model_names_its_executor_and_leaves_the_group_usable(make_group, other):
    group = make_group(Obedient, [1, 1])
    with pytest.raises(rt.WorkerFailed, match=r"(?s)forward: executor 1 raised KeyError.*models\.py") as caught:
        group.forward(np.array([other, RAISE]))
    assert caught.value.rank == 1
    with pytest.raises(ValueError, match="forward first"):
        group.get_outputs()
    group.forward(np.array([MEET, MEET]))
    group.backward()
    group.update(rt.optim.SGD(lr=1))
    assert group.get_params()["w"].tolist() == [-1, -1]


def test_no_update_follows_a_backward_that_failed(make_group):
    group = make_group(Obedient, [1, 1])
    group.forward(np.array([WRONG_SHAPE, 0]))
    with pytest.raises(rt.WorkerFailed, match=r"'w' has shape \(3,\)"):
        group.backward()
    with pytest.raises(ValueError, match="backward first"):
        group.update(rt.optim.SGD())


def test_a_model_that_cannot_be_made_leaves_nothing(job):
    with pytest.raises(TypeError, match="top level"):
        rt.ExecutorGroup(lambda rank: None, [1])
    with pytest.raises(rt.WorkerFailed, match="no model today") as caught:
        rt.ExecutorGroup(fails_on_rank_one, [1, 1])
    assert caught.value.rank == 1
    assert_nothing_is_left(job, [])


def test_an_exit_ends_the_group_while_another_executor_is_busy(job):
    group = rt.ExecutorGroup(Obedient, [1, 1], timeout=DEADLINE)
    pids = pids_of(group)
    with pytest.raises(rt.WorkerFailed, match="executor 1 exited with code 7"):
        group.forward(np.array([HANG, EXIT]))
    assert_nothing_is_left(job, pids)
    with pytest.raises(RuntimeError, match="has ended"):
        group.get_params()
    group.close()


def test_a_killed_executor_is_blamed_and_not_those_that_miss_it_in_the_allreduce(job):
    with rt.ExecutorGroup(Obedient, [1, 1], timeout=DEADLINE) as group:
        pids = pids_of(group)
        group.backward()
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(rt.WorkerFailed, match="executor 1 was killed by SIGKILL"):
            group.update(rt.optim.SGD())
    assert_nothing_is_left(job, pids)


def test_a_timeout_names_the_late_executor(job):
    with rt.ExecutorGroup(Obedient, [1, 1], timeout=1) as group:
        pids = pids_of(group)
        with pytest.raises(rt.Timeout) as caught:
            group.forward(np.array([0, HANG]))
    assert caught.value.ranks == [1]
    assert_nothing_is_left(job, pids)


def test_a_dropped_group_ends_its_executors_and_frees_its_descriptors(job):
    rt.ExecutorGroup(Obedient, [1]).close()  # the job and multiprocessing keep some for good
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    pids = pids_of(rt.ExecutorGroup(Obedient, [1]))
    gc.collect()
    assert_nothing_is_left(job, pids)
    assert len(os.listdir("/proc/self/fd")) == before


CONTROLLER = """
    import os, sys, numpy as np, ringtable as rt
    from tests.executor.models import HANG, Obedient
    group = rt.ExecutorGroup(Obedient, [1, 1], job=sys.argv[1])
    if not os.fork():
        group.close()  # not the child's to close
        os._exit(0)
    os.wait()
    group.forward(np.zeros(2))
    print(*group.get_outputs())
    if sys.argv[2] == "wait":
        group.forward(np.array([0, HANG]))
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_executors_end_with_their_controller(job, children, ending):
    controller = children.python(CONTROLLER, job, "wait" if ending else "exit without closing")
    pids = read_line(controller).split()
    if ending:
        assert read_line(controller) == "hanging"
        controller.send_signal(ending)
    assert controller.wait(DEADLINE) == -(ending or 0)
    eventually(lambda: not any(map(running, pids)))
    if ending == signal.SIGKILL:
        assert_next_start_removes(job)
    assert not files_of(job)


def test_idle_executors_sleep(make_group):
    def cpu_seconds(pid):
        with open(f"/proc/{pid}/schedstat") as file:
            return int(file.read().split()[0]) / 1e9

    pid = pids_of(make_group(Obedient, [1, 1]))[0]
    before = cpu_seconds(pid)
    time.sleep(0.5)
    assert cpu_seconds(pid) - before < 0.05
