import os
import signal

from ringtable.shm.job import hold
from tests import support

MEMBER = """
    import os, sys
    from ringtable.shm.job import hold
    roster = hold(sys.argv[1]).roster
    parent = roster.member()
    if os.fork() == 0:
        print(parent, roster.member())
    sys.stdin.read()
"""


def test_a_stopped_process_is_alive_and_a_killed_one_is_gone_though_its_child_lives(job, children):
    roster = hold(job).roster
    process = children.python(MEMBER, job)
    parent, child = map(int, support.read_line(process).split())
    assert parent != child and roster.pid(parent) == process.pid

    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    assert roster.alive(parent) and not roster.gone(parent)

    process.kill()
    process.wait(support.DEADLINE)
    assert not roster.alive(parent) and roster.gone(parent)
    assert roster.alive(child)

    successor = roster.member()
    assert roster.alive(successor) and roster.gone(parent)


def test_a_forked_child_that_exits_leaves_its_parents_job(job):
    code = """
        import os, sys, ringtable as rt
        rt.shared_array("a", 1, job=sys.argv[1])[0] = 4
        if os.fork() == 0:
            rt.shared_array("b", 1, job=sys.argv[1])
            sys.exit()
        os.wait()
        print(rt.shared_array("a", 1, job=sys.argv[1])[0])
    """
    assert support.run_python(code, job).stdout == "4.0\n"
    assert support.files_of(job) == []
