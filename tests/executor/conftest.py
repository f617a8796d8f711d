import contextlib
import functools
import secrets

import pytest

import ringtable as rt
from tests.executor.models import Empty
from tests.support import DEADLINE


@pytest.fixture(scope="module")
def hosts():
    """For each size, a group with no parameters whose processes other groups can share."""
    with contextlib.ExitStack() as running:
        job = running.enter_context(rt.Job(f"test-{secrets.token_hex(6)}"))
        yield functools.cache(
            lambda size: running.enter_context(rt.ExecutorGroup(Empty, [1] * size, job=job, timeout=DEADLINE))
        )


@pytest.fixture
def make_group(hosts):
    with contextlib.ExitStack() as running:
        yield lambda model, workload, **options: running.enter_context(
            rt.ExecutorGroup(model, workload, shared_group=hosts(len(workload)), **options)
        )
