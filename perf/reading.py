"""How reading a training file scales: time and peak memory at 1M and 10M rows.

Arguments, if any, are the two row counts of a trial run.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from perf.harness import Report
from ringtable.recipes.preparation import own_job, read_splits
from ringtable.recipes.schema import ReadOptions

METHOD = """\
A generated click log has a label, 64-bit user ids (a million distinct), 100,000 text item ids, three small categories
and a price. The libFM file holds the same rows as six `index:value` entries. Each reading runs in a fresh process and
does all that `ringtable train` does before it makes the model: it sizes the arrays, parses, hashes and ranks into
shared memory, and splits the rows. Memory is the growth of that process's peak resident size, shared arrays included.
The smaller files are read three times, and the median is shown."""
BLOCK_ROWS = 250_000


def block(random: np.random.Generator, rows: int) -> pa.Table:
    def text(prefix: str, distinct: int) -> pa.Array:
        return pc.binary_join_element_wise(prefix, pa.array(random.integers(0, distinct, rows)).cast(pa.string()), "")

    columns = {"click": random.integers(0, 2, rows), "item": text("item-", 100_000)}
    columns["user_id"] = random.integers(0, 1_000_000, rows, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    columns |= {name: text(name, distinct) for name, distinct in [("site", 500), ("city", 50), ("device", 5)]}
    return pa.table(columns | {"price": random.lognormal(3, 1, rows).round(2)})


def as_libfm(table: pa.Table) -> pa.Table:
    def entry(name: str, first: int) -> pa.Array:
        indices = pc.add(table[name].combine_chunks().dictionary_encode().indices, first)
        return pc.binary_join_element_wise(indices.cast(pa.string()), "1", ":")

    return pa.table(
        {"click": table["click"]} | {name: entry(name, n * 10**6) for n, name in enumerate(table.column_names[1:])}
    )


def write(path: Path, kind: str, rows: int) -> None:
    random = np.random.default_rng(0)
    shape = as_libfm if kind == "libFM" else lambda table: table
    schema = shape(block(random, 1)).schema
    options = pyarrow.csv.WriteOptions(
        include_header=kind == "CSV", delimiter="," if kind == "CSV" else " ", quoting_style="none"
    )
    with (
        pq.ParquetWriter(path, schema)
        if kind == "Parquet"
        else pyarrow.csv.CSVWriter(str(path), schema, write_options=options)
    ) as writer:
        for start in range(0, rows, BLOCK_ROWS):
            writer.write_table(shape(block(random, min(BLOCK_ROWS, rows - start))))


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def read_once(path: str) -> None:
    with own_job("reading") as job:
        before, start = peak_bytes(), time.perf_counter()
        splits, _ = read_splits(path, None, ReadOptions(), 0, job)
        seconds = time.perf_counter() - start
        held = [*vars(splits.data).values(), splits.train, splits.validation, splits.test]
        print(json.dumps([seconds, peak_bytes() - before, sum(np.asarray(array).nbytes for array in held)]))


def main() -> None:
    few, many = map(int, sys.argv[1:] or [1_000_000, 10_000_000])
    report, rows, ratios = Report("reading", "Reading training files", METHOD), [], {}
    for kind in "CSV", "Parquet", "libFM":
        times = []
        for count in few, many:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "clicks")
                write(path, kind, count)
                command = [sys.executable, "-c", "import sys, perf.reading; perf.reading.read_once(sys.argv[1])", path]
                runs = [json.loads(subprocess.check_output(command)) for _ in range(3 if count == few else 1)]
                seconds, peak, parsed = sorted(runs)[len(runs) // 2]
                sizes = [size / 2**20 for size in (path.stat().st_size, parsed, peak)]
            rows.append([kind, f"{count:,}", seconds, count / seconds, *sizes])
            times.append(seconds)
        ratios[kind] = times[1] / times[0], peak / parsed
    report.table("Time and memory", ["Format", "Rows", "s", "Rows/s", "File MiB", "Parsed MiB", "Peak MiB"], rows)
    for kind, (growth, overhead) in ratios.items():
        report.at_most(f"{kind}: time for {many:,} rows over time for {few:,}", growth, 1.2 * many / few)
        report.at_most(f"{kind}: peak memory over the parsed arrays, {many:,} rows", overhead, 1.5)
    report.save()


if __name__ == "__main__":
    main()
