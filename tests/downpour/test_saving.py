import os

import numpy as np
import pytest

import ringtable as rt
from ringtable.tables.downpour import Server
from tests.downpour.reference import plain, show, sparse_table

pytestmark = pytest.mark.usefixtures("job")


def loaded(directory, **settings):
    table = sparse_table(**settings)
    table.load(directory)
    return table


def test_only_a_full_checkpoint_keeps_the_x_of_a_decayed_row(tmp_path):
    table = sparse_table(show_click_decay_rate=0.5)
    show(table, [1, 1], shows=2, clicks=2)
    table.shrink()
    row = plain(table.rows())[1]
    assert len(row) == 16
    for mode, length in (("checkpoint", 16), ("base", 7)):
        table.save(tmp_path / mode, mode=mode)
        assert plain(loaded(tmp_path / mode).rows()) == {1: row[:length]}
    assert plain(table.rows())[1][7:] == row[7:]
    table.load(tmp_path / "base")
    assert not table.pull([1])[0, 3:].any()


def test_load_overwrites_the_rows_that_it_holds_and_no_others(tmp_path):
    table, other = sparse_table(), sparse_table(7, lr=0.5)
    show(table, [1, 2])
    table.save(tmp_path)
    show(other, [2, 3], shows=9, clicks=9)
    before = plain(other.rows())
    other.load(tmp_path)
    assert plain(other.rows()) == before | plain(table.rows())


def test_deltas_pile_up_on_a_base_also_after_a_restart(tmp_path):
    table = sparse_table()
    show(table, [1, 2], clicks=1)
    table.save(tmp_path, mode="base", keep=1)
    for key in (2, 3, 4):
        table = sparse_table()
        show(table, [key], shows=key, clicks=1)
        assert table.save(tmp_path, mode="delta", keep=1).tolist() == [key]
    assert table.save(tmp_path, mode="delta", keep=1).tolist() == []
    assert loaded(tmp_path).pull([1, 2, 3, 4])[:, 0].tolist() == [1, 2, 3, 4]
    table.save(tmp_path, mode="base", keep=1)
    assert loaded(tmp_path).keys().tolist() == [4]


@pytest.mark.parametrize("mode", ["delta", "base", "checkpoint_and_age"])
def test_a_save_that_fails_changes_no_row(tmp_path, monkeypatch, mode):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    table = sparse_table()
    show(table, [1], clicks=1)
    before = plain(table.rows())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(rt.CheckpointError, match="No space"):
        table.save(tmp_path, mode=mode)
    assert plain(table.rows()) == before


def test_a_save_does_not_supersede_what_it_cannot_replace(tmp_path):
    table = sparse_table()
    show(table, [1], clicks=1)
    table.save(tmp_path, mode="base")
    with pytest.raises(rt.CheckpointError, match="a directory of its own"):
        sparse_table(2).save(tmp_path)
    with pytest.raises(rt.CheckpointError, match="Save a base before a delta"):
        sparse_table(lr=0.5).save(tmp_path, mode="delta")
    with pytest.raises(ValueError, match="mode must be one of"):
        table.save(tmp_path, mode=1)
    assert loaded(tmp_path).keys().tolist() == [1]


def test_files_that_are_missing_damaged_or_of_another_width_are_refused(tmp_path):
    table = sparse_table()
    with pytest.raises(rt.CheckpointError):
        table.load(tmp_path)
    show(table, [1], clicks=1)
    table.save(tmp_path, mode="base")
    with pytest.raises(rt.CheckpointError, match="embedx_dim=8"):
        loaded(tmp_path, embedx_dim=4)
    show(table, [1], clicks=1)
    before = plain(table.rows())
    (part,) = tmp_path.rglob("*.safetensors")
    part.write_bytes(part.read_bytes()[:-1])
    for call in (lambda: table.load(tmp_path), lambda: table.save(tmp_path, mode="delta")):
        with pytest.raises(rt.CheckpointError, match=part.name):
            call()
    assert plain(table.rows()) == before


@pytest.mark.parametrize("rule", ["adam", "naive"])
def test_training_goes_on_from_rt_load_as_if_it_had_not_stopped(job, tmp_path, rule):
    def make(job):
        server = Server("clicks", job=job)
        sparse = server.add_sparse_table(0, lr=0.1)
        return sparse, server.add_dense_table(1, lr=0.1, rule=rule, params={"w": np.ones(70_001)})

    def train(sparse, dense, seed):
        rng = np.random.default_rng(seed)
        show(sparse, rng.integers(0, 40, 60), clicks=rng.integers(0, 2, 60), grad=rng.normal())
        dense.push({"w": rng.normal(size=70_001)})
        assert sparse.shrink()

    def state(sparse, dense):
        return plain(sparse.rows()), dense.pull()["w"].tobytes(), sparse.version, dense.version

    tables = make(job)
    show(tables[0], [99], shows=8.01)
    for seed in range(3):
        if seed:
            train(*tables, seed)
        rt.save(tmp_path, tables, delta=True)
    assert 99 not in tables[0].rows() and plain(loaded(tmp_path).rows()) == plain(tables[0].rows())
    with rt.Job(job + "-new") as new, rt.Job(job + "-old") as old:
        replaced = make(old)
        train(*replaced, 5)
        rt.load(tmp_path, job=old)
        made, _ = rt.load(tmp_path, job=new)
        copies = [tables, replaced, (made["clicks/0"], made["clicks/1"])]
        for each in copies:
            train(*each, 3)
        assert state(*copies[0]) == state(*copies[1]) == state(*copies[2]) == state(*make(new))
