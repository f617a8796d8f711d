import json
import shutil

import numpy as np
import pytest

import ringtable as rt
from tests import support
from tests.checkpoints.support import IDS, folders, make, manifest, newest, rewrite_manifest, state, states, train


@pytest.fixture
def tables(job, tmp_path):
    """Saved in full and then as a delta, and changed since."""
    tables = [train(make("fixed"), 0), train(make("hashed", rows=None, min_count=2), 0)]
    rt.save(tmp_path, tables)
    tables[1].remove(IDS[:50])
    rt.save(tmp_path, [train(table, 1, steps=1) for table in tables], extra={"step": 2}, delta=True)
    return [train(table, 2) for table in tables]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "cut short": lambda data: data[:-1],
    "emptied": lambda data: b"",
    "lengthened": lambda data: data + b"0",
    "first byte": lambda data: flip(data, 0),
    "late byte": lambda data: flip(data, len(data) - 5),
    "deleted": lambda data: None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_refused_by_name_before_any_row_changes(damage, tables, new_job, tmp_path):
    before, empty, half = states(tables), new_job(), new_job()
    lone = train(make("hashed", rows=None, min_count=2, job=half), 5)
    lone_before = state(lone)
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(paths) > 12
    for path in paths:
        data = path.read_bytes()
        path.unlink()
        if (damaged := DAMAGE[damage](data)) is not None:
            path.write_bytes(damaged)
        for target in (None, empty, half):
            with pytest.raises(rt.CheckpointError) as refusal:
                rt.load(tmp_path, job=target)
            assert str(path) in str(refusal.value)
        path.write_bytes(data)
    assert states(tables) == before and state(lone) == lone_before
    assert len(support.files_of(empty)) <= 1  # at most the job's own file
    with pytest.raises(rt.NotFound):
        rt.Table.attach("fixed", job=half)


def test_a_newer_format_is_named_as_such(tables, tmp_path):
    (newest(tmp_path) / "manifest.json").write_text(json.dumps({**manifest(newest(tmp_path)), "version": 2}))
    with pytest.raises(rt.CheckpointError, match=r"manifest\.json has format version 2.*newer release"):
        rt.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["tables"][0]["rows"]["parts"][0].update(name="../../x"), "not a plain file name"),
        (lambda m: m["parent"].update(folder="/tmp"), "not a plain file name"),
        (lambda m: m["parent"].update(checksum="0"), "not the one that the delta"),
        (lambda m: m.update(parent=None), "lacks rows of table 'fixed'"),
        (lambda m: m["tables"][0]["rows"].update(delta=False), "lacks rows of table 'fixed'"),
        (lambda m: m["tables"][0]["rows"]["parts"][0].update(rows=1), "it holds"),
        (lambda m: m["tables"][0]["rows"]["parts"][0].update(bytes=1 << 60), "where the manifest says"),
        (lambda m: m["tables"][1].update(updates=-1), '"updates" cannot be -1'),
        (lambda m: m["tables"][1].update(kind="tree"), "newer release"),
        (lambda m: m["tables"][1]["config"].update(colour="red"), "newer release"),
        (lambda m: m["tables"][1]["config"]["optimizer"].update(type="Lion"), "newer release"),
        (lambda m: m["extra"]["arrays"][0].update(numpy_dtype="O"), "its arrays are not"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused_though_its_checksum_fits(change, message, tables, tmp_path):
    before = states(tables)
    rewrite_manifest(newest(tmp_path), change)
    with pytest.raises(rt.CheckpointError, match=message):
        rt.load(tmp_path)
    assert states(tables) == before


def test_a_delta_without_its_parent_is_refused_and_the_next_save_is_whole(tables, new_job, tmp_path):
    shutil.rmtree(tmp_path / "ringtable-000001")
    with pytest.raises(rt.CheckpointError, match="ringtable-000001, which is missing"):
        rt.load(tmp_path)
    rt.save(tmp_path, tables, delta=True)
    assert states(rt.load(tmp_path, job=new_job())[0]) == states(tables)


def test_a_table_with_another_config_is_refused_before_any_row_changes(tables, new_job, tmp_path):
    job = new_job()
    ours = [train(make("fixed", job=job), 7), train(make("hashed", rows=None, dim=8, job=job), 7)]
    before = states(ours)
    with pytest.raises(rt.CheckpointError, match=r"'hashed'.*dim=8.*dim=4") as refusal:
        rt.load(tmp_path, job=job)
    assert isinstance(refusal.value, ValueError) and states(ours) == before


def test_a_path_with_no_checkpoint_is_named(job, tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "absent", tmp_path / "file"):
        with pytest.raises(rt.CheckpointError, match=f"no checkpoint (at|in) {path}"):
            rt.load(path)
    with pytest.raises(rt.CheckpointError, match=r"cannot be written to .*file"):
        rt.save(tmp_path / "file", [make()])


def test_bad_arguments_are_named_and_write_nothing(new_job, tmp_path):
    table = make()
    for arguments, error, message in [
        ({"tables": ["items"]}, TypeError, "'items' is not one"),
        ({"tables": None}, TypeError, "list of tables"),
        ({"tables": [rt.Table.attach("items", readonly=True)]}, ValueError, "read-only"),
        ({"tables": [table, make(job=new_job())]}, ValueError, "Two different tables"),
        ({"extra": [1]}, TypeError, "dict from names"),
        ({"extra": {1: 1}}, TypeError, "must be strings"),
        ({"extra": {"__metadata__": 1}}, ValueError, "Rename"),
        ({"extra": {"state": {"a": 1}}}, TypeError, r"extra\['state'\].*Nothing is pickled"),
        ({"keep": 0}, ValueError, "keep"),
        ({"directory": ""}, ValueError, "empty"),
        ({"directory": [table]}, TypeError, "must be a path"),
    ]:
        with pytest.raises(error, match=message):
            rt.save(**{"directory": tmp_path, "tables": [table], **arguments})
    assert folders(tmp_path) == []
    rt.save(tmp_path, [table, rt.Table.attach("items")], extra={"step": np.int8(1)})
    with pytest.raises(ValueError, match="device"):
        rt.load(tmp_path, device="gpu")
