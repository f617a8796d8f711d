import json

import numpy as np
import pytest
from click.testing import CliRunner

import ringtable as rt
from ringtable.cli import main
from tests.checkpoints.support import IDS, folders, make, newest, train


def run(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def tables(job, tmp_path):
    """Saved in full and as two deltas, in which keys go and one comes back."""
    fixed, hashed = train(make("fixed", dtype="bfloat16", dim=3), 0), make("hashed", rows=None)
    hashed.put([2**64 - 1, *IDS.tolist()], np.arange(301.0 * 4).reshape(-1, 4))
    rt.save(tmp_path / "saves", [fixed, hashed])
    hashed.remove([0, 7, 299, 2**64 - 1])
    rt.save(tmp_path / "saves", [train(fixed, 1), hashed], delta=True)
    hashed.put([7, 8, 2**63], np.ones((3, 4)))
    hashed.remove([9])
    rt.save(tmp_path / "saves", [fixed, hashed], extra={"step": np.int32(3)}, delta=True)
    return fixed, hashed


def damage(directory):
    path = directory / "ringtable-000001" / "table-1.000001.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    return path


def test_inspect_describes_the_directory_and_its_newest_checkpoint(tables, tmp_path):
    report = json.loads(run("inspect", tmp_path / "saves", "--json").stdout)
    assert (report["verified"], report["error"], report["path"]) == (True, None, str(newest(tmp_path / "saves")))
    assert [entry["parent"] for entry in report["checkpoints"]] == [None, "ringtable-000001", "ringtable-000002"]
    fields = ("name", "rows", "version", "rows_written", "rows_removed")
    assert [[table[field] for field in fields] for table in report["tables"]] == [
        ["fixed", 300, 6, 0, 0],
        ["hashed", 298, 0, 3, 1],
    ]
    assert report["extra"] == [{"name": "step", "dtype": "int32", "shape": []}]
    text = run("inspect", tmp_path / "saves")
    assert text.exit_code == 0 and "3 changed, 1 removed" in text.stdout and "Verified" in text.stdout


def test_inspect_names_a_damaged_file_and_still_lists_the_checkpoints(tables, tmp_path):
    path = damage(tmp_path / "saves")
    result = run("inspect", tmp_path / "saves")
    assert result.exit_code == 1 and str(path) in result.stderr
    assert "ringtable-000002" in result.stdout and "Verified" not in result.stdout
    assert not json.loads(run("inspect", tmp_path / "saves", "--json").stdout)["verified"]
    assert run("inspect", tmp_path / "saves", "--quick").exit_code == 0
    assert "no checkpoint at" in run("inspect", tmp_path / "absent").stderr


def test_export_writes_sorted_ids_and_float32_weights(tables, tmp_path):
    assert run("export", tmp_path / "saves", tmp_path / "out").exit_code == 0
    assert len(folders(tmp_path / "out")) == 4
    for table in tables:
        ids, weights = (np.load(tmp_path / "out" / f"{table.name}.{part}.npy") for part in ("ids", "weights"))
        assert ids.tolist() == table.keys().tolist()
        np.testing.assert_array_equal(weights, table.lookup(ids), strict=True)


def test_export_gives_downpour_parameters_their_shapes(job, tmp_path):
    server, params = rt.downpour.Server(name="ctr"), {"w": np.arange(6.0).reshape(2, 3), "b": np.ones(3)}
    sparse, dense = server.add_sparse_table(0, embedx_dim=2), server.add_dense_table(1, params=params)
    sparse.push([9, 4, 9], np.ones((3, 6)) * 5)
    rt.save(tmp_path, [sparse, dense])
    assert run("export", tmp_path, tmp_path / "out").exit_code == 0
    arrays = {path.name.split(".")[1] + path.name[4]: np.load(path) for path in (tmp_path / "out").iterdir()}
    assert sorted(arrays) == ["b1", "click0", "ids0", "show0", "w0", "w1", "x0"]
    pulled = np.column_stack([arrays[name] for name in ("show0", "click0", "w0", "x0")])
    assert np.array_equal(pulled, sparse.pull(arrays["ids0"]))
    assert np.array_equal(arrays["w1"], params["w"]) and np.array_equal(arrays["b1"], params["b"])


def test_export_keeps_any_names_apart_and_inside_its_folder(job, tmp_path):
    names = ["../a", "__/a", "/a", "товары", "-x", "я" * 1000]
    rt.save(tmp_path / "saves", [make(name, rows=None) for name in names])
    assert run("export", tmp_path / "saves", tmp_path / "out").exit_code == 0
    assert folders(tmp_path) == ["out", "saves"] and len(folders(tmp_path / "out")) == 2 * len(names)
    assert np.load(tmp_path / "out" / "товары.weights.npy").shape == (0, 4)


def test_a_refused_export_writes_nothing(tables, tmp_path):
    path = damage(tmp_path / "saves")
    assert "only ['fixed', 'hashed']" in run("export", tmp_path / "saves", tmp_path / "out", "--table", "x").stderr
    assert str(path) in run("export", tmp_path / "saves", tmp_path / "out").stderr
    assert folders(tmp_path / "out") == []
    run("export", tmp_path / "saves", tmp_path / "out", "--table", "fixed")
    assert folders(tmp_path / "out") == ["fixed.ids.npy", "fixed.weights.npy"]
