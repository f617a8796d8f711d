"""Train a small network from one controller, on three executors of which the first takes half of each batch."""

import numpy as np

import ringtable as rt

FEATURES, HIDDEN = 8, 32


class Network:
    def __init__(self, rank):
        rng = np.random.default_rng(0)  # the same on every rank, so that the replicas start equal
        self.params = {
            "hidden": rng.normal(0, FEATURES**-0.5, (FEATURES, HIDDEN)).astype(np.float32),
            "bias": np.zeros(HIDDEN, np.float32),
            "last": rng.normal(0, HIDDEN**-0.5, HIDDEN).astype(np.float32),
        }

    def forward(self, data, label):
        self.data, self.label = data, label
        self.activations = np.maximum(data @ self.params["hidden"] + self.params["bias"], 0)
        self.probabilities = 1 / (1 + np.exp(-self.activations @ self.params["last"]))
        return self.probabilities

    def backward(self, out_grads):
        """The gradients of the cross-entropy, summed over this executor's rows."""
        errors = self.probabilities - self.label
        inner = np.outer(errors, self.params["last"]) * (self.activations > 0)
        return {"hidden": self.data.T @ inner, "bias": inner.sum(axis=0), "last": self.activations.T @ errors}


def main():
    data = np.random.default_rng(1).normal(size=(10_000, FEATURES)).astype(np.float32)
    labels = (data[:, 0] * data[:, 1] + data[:, 2] > 0).astype(np.float32)
    train, test = np.arange(8_000), slice(8_000, None)
    optimizer = rt.optim.Adam(lr=0.01, bias_correction=True)

    with rt.ExecutorGroup(Network, workload=[2, 1, 1]) as executors:
        for epoch in range(4):
            for rows in np.array_split(train, 60):
                executors.forward(data[rows], labels[rows])
                executors.backward()
                executors.update(optimizer)
            executors.forward(data[test], is_train=False)
            print(f"epoch {epoch}: held-out AUC {rt.metrics.auc(labels[test], executors.get_outputs()):.3f}")


if __name__ == "__main__":
    main()
