"""Train a DLRM-style click model on made-up data, with one copy of the tables for all ranks.

Run `python examples/dlrm.py` for 2 ranks, or start it with `ringtable run -n 4` or torchrun.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import ringtable as rt
import ringtable.torch

ROWS = {"user": 300, "item": 200, "hour": 24}
DENSE, DIM, HISTORY = 4, 16, 5


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"optimizer": rt.optim.RowwiseAdagrad(lr=0.1), "initializer": rt.initializers.Normal(0.1)}
        self.fields = nn.ModuleDict(
            {name: ringtable.torch.Embedding(rows, DIM, name=name, **options) for name, rows in ROWS.items()}
        )
        self.history = ringtable.torch.EmbeddingBag(ROWS["item"], DIM, name="item", **options)  # the same table
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.ReLU(), nn.Linear(32, DIM))
        vectors = len(ROWS) + 2
        self.pairs = tuple(torch.triu_indices(vectors, vectors, 1))
        self.top = nn.Sequential(nn.Linear(DIM + len(self.pairs[0]), 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch):
        dense = self.bottom(batch["dense"])
        fields = [table(batch[name]) for name, table in self.fields.items()]
        vectors = torch.stack([dense, self.history(batch["history"]), *fields], 1)
        products = (vectors @ vectors.transpose(1, 2))[:, *self.pairs]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def click_log(count):
    """Users click on items that suit their hidden taste."""
    log = {name: torch.randint(rows, (count,)) for name, rows in ROWS.items()}
    log["history"], log["dense"] = torch.randint(ROWS["item"], (count, HISTORY)), torch.randn(count, DENSE)
    taste, style = torch.randn(ROWS["user"], 2), torch.randn(ROWS["item"], 2)
    appeal = 2 * (taste[log["user"]] * style[log["item"]]).sum(1) + log["dense"][:, 0]
    return log | {"click": torch.bernoulli(appeal.sigmoid())}


def main(group):
    dist.init_process_group("ringtable")
    torch.manual_seed(0)
    log, train_rows = click_log(36_000), 32_000
    model = nn.parallel.DistributedDataParallel(DLRM())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    ringtable.torch.attach(optimizer, model, group=group)
    held_out = {name: column[train_rows + group.rank :: group.size] for name, column in log.items()}

    for epoch in range(2):
        for rows in group.batches(train_rows, 256):
            batch = {name: column[rows] for name, column in log.items()}
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(batch), batch["click"]).backward()
            optimizer.step()
        with torch.no_grad():
            auc = rt.metrics.auc(held_out["click"], model(held_out), group=group)
        if group.rank == 0:
            print(f"epoch {epoch}: AUC {auc:.3f} on held-out rows")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(rt.init())
    else:
        rt.launch(main, 2)
