import errno
import os
import select
import subprocess
import sys

import pytest

from ringtable.shm import syscalls
from tests import support


def test_a_memory_file_holds_bytes_and_is_not_inherited():
    with open(syscalls.memfd_create("name"), "w+b", buffering=0) as file:
        file.write(b"abc")
        assert os.pread(file.fileno(), 9, 0) == b"abc"
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_becomes_readable_when_its_process_ends():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        with open(syscalls.pidfd_open(child.pid), "rb", buffering=0) as pidfd:
            assert not select.select([pidfd], [], [], 0)[0]
            child.communicate(b"\n", timeout=support.DEADLINE)
            assert select.select([pidfd], [], [], support.DEADLINE)[0]
        with pytest.raises(ProcessLookupError):
            syscalls.pidfd_open(child.pid)


def test_a_failed_read_raises_its_errno():
    with pytest.raises(OSError) as raised:
        syscalls.read_cached_byte(-1, 0)
    assert raised.value.errno == errno.EBADF
