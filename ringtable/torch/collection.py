"""The module that serves many tables in one call."""

from typing import Any

import torch

from ringtable import tables
from ringtable.shm.job import JobLike
from ringtable.torch.recording import Lookup, TableModule
from ringtable.torch.tensors import as_array, not_compiled


class EmbeddingCollection(TableModule):
    """`rt.EmbeddingCollection` as a module, with the same arguments and inputs. `tables` maps names to tables.

    All features pass through one node of autograd's graph, which is cheaper than a module for each.
    """

    def __init__(
        self,
        features: Any,
        *,
        optimizer: tables.optim.Optimizer | None = None,
        name: str | None = None,
        job: JobLike = None,
    ) -> None:
        collection = tables.EmbeddingCollection(features, optimizer=optimizer, name=name, job=job)
        super().__init__({f"{name}.": table for name, table in collection.tables.items()})
        self.tables, self._collection = collection.tables, collection

    def extra_repr(self) -> str:
        return f"tables={list(self.tables)}"

    @not_compiled
    def forward(self, inputs: Any, weights: Any = None) -> Any:
        """Return tensors nested as `inputs` is."""
        nest = self._collection._nest
        if weights is not None and torch.is_grad_enabled():
            for scales in nest.flatten(weights, "weights"):
                if getattr(getattr(scales, "values", None), "requires_grad", False):
                    raise ValueError("A collection's weights get no gradient. Detach them, or use an EmbeddingBag.")
        flat = [
            as_array(ids.to(self._device)) if isinstance(ids, torch.Tensor) else ids
            for ids in nest.flatten(inputs, "inputs")
        ]
        planned = self._collection._lookups(nest.pack(inputs, flat), weights)
        results = self._look_up([Lookup(*part[:5], shape) for _, part, shape in planned]) if planned else []
        outputs: list[torch.Tensor | None] = [None] * len(nest.leaves)
        for (index, _, _), result in zip(planned, results, strict=True):
            outputs[index] = result
        return nest.pack(inputs, outputs)
