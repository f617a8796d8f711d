import shutil

import pytest

import ringtable as rt
from tests.checkpoints.support import states
from tests.checkpoints.test_groups import begin, finish, uninterrupted
from tests.torch import ranks


def load_with_a_stale_or_damaged_copy(group, directory, stale, damaged):
    tables = rt.load(stale, group=group)[0]
    before, last = states(tables), group.rank == group.size - 1
    with pytest.raises(rt.CheckpointError, match="hosts see different checkpoints"):
        rt.load(stale if last else directory, group=group)
    with pytest.raises(rt.CheckpointError, match="damaged"):
        rt.load(damaged if last else directory, group=group)
    assert states(tables) == before
    return finish(group, directory)


def test_every_host_loads_the_same_checkpoint_or_none_does(job, tmp_path):
    directory = tmp_path / "saves"
    ranks.run("ab", begin, directory)
    damaged = shutil.copytree(directory, tmp_path / "copy")
    part = damaged / "ringtable-000003" / "table-1.000000.safetensors"
    part.write_bytes(part.read_bytes()[::-1])
    results = ranks.run("aab", load_with_a_stale_or_damaged_copy, directory, directory / "ringtable-000001", damaged)
    assert results == [uninterrupted(job)] * 3
