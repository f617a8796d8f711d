import functools
import importlib.util

import pytest

from tests.gpu.workers import Machine
from tests.support import run_python


@functools.cache
def _has_gpu():
    probe = "import ctypes; ctypes.CDLL('libcuda.so.1'); import cupy; assert cupy.cuda.runtime.getDeviceCount()"
    return importlib.util.find_spec("cupy") is not None and run_python(probe).returncode == 0


@pytest.fixture(scope="session")
def real_machine():
    if not _has_gpu():
        pytest.skip("this needs CuPy and a GPU")
    machine = Machine()
    yield machine
    machine.close()


@pytest.fixture
def gpu(real_machine, job):
    """Workers on the real GPU. tests/cuda runs the same tests with workers on a stand-in."""
    real_machine.job = job
    yield real_machine
    real_machine.end_test()
