"""Train a click model with two Downpour workers that never wait for each other.

    python examples/downpour.py                 on a generated click log
    python examples/downpour.py TRAIN TEST      on libFM files with one `index:1` for each field, such as Frappe's

The model is a factorization machine: each key's `w`, the products of the keys' `x` in pairs, and a dense bias.
"""

import argparse
import gzip

import numpy as np

import ringtable as rt

W, X = 2, slice(3, None)  # a pulled row is [show, click, w, x...]


def generate(examples=40_000, fields=6):
    rng = np.random.default_rng(0)
    values = rng.zipf(1.3, (examples, fields)) % 1000
    keys = 1 + values + 1000 * np.arange(fields)
    logits = rng.normal(0, 0.8, 1 + 1000 * fields)[keys].sum(axis=1)
    labels = rng.random(examples) < 1 / (1 + np.exp(-logits))
    cut = examples * 4 // 5
    return (keys[:cut], labels[:cut]), (keys[cut:], labels[cut:])


def read_libfm(path):
    try:
        with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as lines:
            columns = np.loadtxt((line.replace(":", " ") for line in lines), ndmin=2)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} cannot be read as libFM lines of equal length: {error}") from None
    if columns.shape[1] < 3 or (columns[:, 2::2] != 1).any():
        raise SystemExit(
            f"Each line of {path} must be a label and `index:1` pairs: this example takes only categories."
        )
    return 1 + columns[:, 1::2].astype(np.int64), columns[:, 0] > 0  # key 0 would be padding


def predict(pulled):
    rows = pulled["features"]
    x = rows[..., X]
    pairs = (x.sum(axis=1) ** 2 - (x**2).sum(axis=1)).sum(axis=1) / 2
    logits = pulled["bias"] + rows[..., W].sum(axis=1) + pairs
    return (1 + np.tanh(logits / 2)) / 2


def gradients(pulled, labels):
    """Of the summed log loss for the rows, each of which steps once for each example; of the mean for the bias."""
    error = predict(pulled) - labels
    x = pulled["features"][..., X]
    rows = np.zeros_like(pulled["features"])
    rows[..., W] = error[:, None]
    rows[..., X] = error[:, None, None] * (x.sum(axis=1, keepdims=True) - x)
    return {"features": rows, "bias": error.mean()}


def train(group, worker, keys, labels, epochs):
    with worker:
        for epoch in range(epochs):
            order = np.random.default_rng(epoch).permutation(len(keys))
            for part in group.batches(len(keys), 64):
                chosen = order[part]
                if len(chosen):
                    batch = {"features": keys[chosen]}
                    worker.push(batch, gradients(worker.pull(batch), labels[chosen]), labels[chosen])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="TRAIN TEST")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if len(options.files) not in (0, 2):
        parser.error("give a training file and a test file, or neither")
    training, (test_keys, test_labels) = map(read_libfm, options.files) if options.files else generate()

    server = rt.downpour.Server()
    sparse = server.add_sparse_table(0, lr=0.1, initial_range=0.01)
    server.add_dense_table(1, lr=0.001, params={"bias": np.zeros(())})
    worker = rt.downpour.Worker(server, window=2)
    worker.add_sparse_table(0, slots=["features"])
    worker.add_dense_table(1)
    rt.launch(train, 2, args=(worker, *training, options.epochs))

    scores = predict(worker.pull({"features": test_keys}))
    wide = sum(len(row) > 7 for row in sparse.rows().values())
    print(f"{len(sparse)} keys, {wide} of them with x")
    print(
        f"held-out logloss {rt.metrics.logloss(test_labels, scores):.4f}, AUC {rt.metrics.auc(test_labels, scores):.4f}"
    )


if __name__ == "__main__":
    main()
