import pytest

from tests.gpu.workers import Machine


@pytest.fixture(scope="session")
def standin_machine(tmp_path_factory):
    machine = Machine(standin_cache=tmp_path_factory.mktemp("kernels"))
    yield machine
    machine.close()


@pytest.fixture
def gpu(standin_machine, job):
    """Workers whose `cupy` is the stand-in."""
    standin_machine.job = job
    yield standin_machine
    standin_machine.end_test()
