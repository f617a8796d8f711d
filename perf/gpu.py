"""Tables and allreduce on one GPU, against a plain copy, PyTorch and Gloo. Name sections to run only those."""

import os
import sys
import tempfile
import traceback
from pathlib import Path

import cupy
import numpy as np

import ringtable as rt
from perf.harness import Report, elapsed, side_by_side

ROWS, DIM, BAG = 4_000_000, 128, 32
LOOKUP_BAGS, TRAINING_BAGS = 131_072, 16_384
ALLREDUCE_BYTES = 64 << 20
ROW_BYTES = 4 * DIM

METHOD = f"""\
A float32 table of {ROWS:,} rows of {DIM}, bags of {BAG} uniform ids, inputs already on the GPU: {LOOKUP_BAGS:,} bags
in a lookup, and {TRAINING_BAGS:,} in a training step. Times are wall-clock,
from Python, with ringtable's checks on and the GPU idle at the start and the end. Bandwidth counts the rows read and
written, as it does for the copy. PyTorch runs `EmbeddingBag(sparse=True)` with `torch.optim.Adagrad`, on the same
ids and output gradients. The allreduce is between two processes on the one GPU, and Gloo gets CUDA tensors.
"""


def timer(work, repeats=10):
    """A function that measures the seconds of one call of `work`."""

    def run():
        for _ in range(repeats):
            work()
        cupy.cuda.runtime.deviceSynchronize()

    run()  # compiles, and fills the memory pools
    return lambda: elapsed(run) / repeats


def make_table(name, **options):
    return rt.Table(rt.TableConfig(ROWS, DIM, name=name, combiner="sum", device="cuda:0", **options))


def make_bags(bags, skewed=False):
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.05, bags * BAG) % ROWS if skewed else rng.integers(ROWS, size=bags * BAG)
    return cupy.asarray(ids), cupy.asarray(np.arange(bags + 1) * BAG)


def lookups(report):
    table, (ids, offsets) = make_table("lookups"), make_bags(LOOKUP_BAGS)
    rows, other = (cupy.empty((len(ids), DIM), "float32") for _ in range(2))
    pooled = cupy.empty((LOOKUP_BAGS, DIM), "float32")
    seconds = side_by_side(
        {
            "copy": timer(lambda: other.data.copy_from_device_async(rows.data, rows.nbytes)),
            "gather": timer(lambda: table.lookup(ids, out=rows)),
            "pooled lookup": timer(lambda: table.pooled(ids, offsets, out=pooled)),
        }
    )
    moved = {"copy": 2 * len(ids), "gather": 2 * len(ids), "pooled lookup": len(ids) + LOOKUP_BAGS}
    speed = {name: moved[name] * ROW_BYTES / seconds[name] / 1e9 for name in moved}
    report.table("Lookups", ["", "ms", "GB/s"], [[name, seconds[name] * 1e3, speed[name]] for name in moved])
    for name in ("gather", "pooled lookup"):
        report.at_least(f"GPU {name} against copy bandwidth", 100 * speed[name] / speed["copy"], 70, "%")
    table.drop()


def training(report):
    import torch

    table = make_table("training", optimizer=rt.optim.Adagrad(lr=0.01, initial_accumulator_value=0, epsilon=1e-10))
    bag = torch.nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=True, include_last_offset=True, device="cuda:0")
    optimizer = torch.optim.Adagrad(bag.parameters(), lr=0.01)
    grads = cupy.asarray(np.random.default_rng(1).normal(size=(TRAINING_BAGS, DIM)).astype("float32"))

    def compare(ids, offsets):
        torch_ids, torch_offsets, torch_grads = map(torch.from_dlpack, (ids, offsets, grads))

        def ours():
            table.pooled(ids, offsets)
            table.update_pooled(ids, offsets, grads)

        def theirs():
            optimizer.zero_grad()
            bag(torch_ids, torch_offsets).backward(torch_grads)
            optimizer.step()

        seconds = side_by_side({"ours": timer(ours), "theirs": timer(theirs)})
        return [seconds["ours"] * 1e3, seconds["theirs"] * 1e3, seconds["theirs"] / seconds["ours"]]

    rows = [[name, *compare(*make_bags(TRAINING_BAGS, name == "Zipf"))] for name in ("uniform", "Zipf")]
    report.table("Pooled lookup plus Adagrad update", ["ids", "ringtable, ms", "PyTorch, ms", "ratio"], rows)
    report.at_least("GPU lookup plus update against sparse EmbeddingBag", rows[0][-1], 3)
    table.drop()


def allreduce_rank(group, store):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=Path(store).as_uri(), rank=group.rank, world_size=group.size)
    buffer = group.zeros(ALLREDUCE_BYTES // 4, device="cuda:0")
    tensor = torch.zeros(ALLREDUCE_BYTES // 4, device="cuda:0")
    seconds = side_by_side(
        {
            "group buffer": timer(lambda: group.allreduce(buffer)),
            "any tensor": timer(lambda: group.allreduce(tensor)),
            "any tensor, ring": timer(lambda: group.allreduce(tensor, algorithm="ring")),
            "Gloo": timer(lambda: dist.all_reduce(tensor)),
        }
    )
    dist.destroy_process_group()
    return seconds


def allreduce(report):
    with tempfile.TemporaryDirectory() as folder:
        ranks = rt.launch(allreduce_rank, 2, args=(f"{folder}/store",), timeout=60)
    seconds = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
    rows = [[name, taken * 1e3, seconds["Gloo"] / taken] for name, taken in seconds.items()]
    report.table(f"Allreduce of {ALLREDUCE_BYTES >> 20} MiB, 2 ranks", ["", "ms", "against Gloo"], rows)
    report.at_least("GPU allreduce of a group buffer against Gloo", rows[0][-1], 20)


def main():
    gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    report, failed = Report("gpu", f"On a GPU: {gpu}", METHOD), []
    for section in (lookups, training, allreduce):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            try:
                section(report)
            except Exception:
                traceback.print_exc()
                failed.append(section.__name__)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")
    report.save()


if __name__ == "__main__":
    main()
