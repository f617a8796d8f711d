import pytest

import ringtable as rt


@pytest.fixture
def client(job):
    """A client of a server with three shards in this process, and a table "items" of four columns."""
    with rt.ParameterServer(shards=3), rt.ParameterClient(timeout=30) as connected:
        connected.init_table("items", 1_000_000, 4, optimizer=rt.optim.SGD(lr=1))
        yield connected
