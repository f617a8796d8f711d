"""torch.nn's embedding modules, over tables that all processes of a job share."""

import collections
import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
import xxhash

from ringtable.shm.errors import NotFound
from ringtable.shm.job import JobLike, job_name
from ringtable.shm.segment import Segment
from ringtable.tables.config import TableConfig
from ringtable.tables.features.inputs import checked_offsets
from ringtable.tables.initializers import Constant, Normal
from ringtable.tables.table import Table
from ringtable.torch import state
from ringtable.torch.recording import Lookup, TableModule
from ringtable.torch.tensors import as_array, not_compiled

_MODES = ("sum", "mean", "max")
_unnamed: collections.defaultdict[str, Iterator[int]] = collections.defaultdict(itertools.count)  # by job


class _OneTable(TableModule):
    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        name: str | None = None,
        padding_idx: int | None = None,
        sparse: bool = True,
        job: JobLike = None,
        **options: Any,
    ) -> None:
        given: Table | None = options.pop("_table", None)  # by from_table
        config = given.config if given is not None else _config(num_embeddings, embedding_dim, name, job, options)
        padding_idx = _checked_padding(padding_idx, config.rows)
        table = Table(config, job=job) if given is None else given
        super().__init__({"": table})
        self.table, self.padding_idx = table, padding_idx
        self.num_embeddings, self.embedding_dim = config.rows, config.dim
        if padding_idx is not None and given is None and table.version == 0:
            zeros = np.zeros((1, config.dim), np.float32)
            _once(table, f"padding {padding_idx}", lambda: table.put([padding_idx], zeros))

    @classmethod
    def from_pretrained(cls, embeddings: torch.Tensor, *, freeze: bool = True, **options: Any) -> Self:
        """Make a module whose rows start as `embeddings`. `options` are the constructor's.

        The rows are written once, so a late or restarted rank undoes no training.
        """
        weight = torch.as_tensor(embeddings).detach()
        if weight.ndim != 2:
            raise ValueError(f"embeddings must have shape (rows, dim), not {tuple(weight.shape)}.")
        module = cls(*weight.shape, **{"initializer": Constant(0.0), **options})
        digest = xxhash.xxh3_64_hexdigest(as_array(weight.cpu().contiguous()).view(np.uint8))
        _once(module.table, f"pretrained {digest}", lambda: state.replace_rows(module.table, weight))
        return module.requires_grad_(not freeze)

    @classmethod
    def from_table(cls, table: Table, **options: Any) -> Self:
        """Make a module over a table that exists, such as one from `rt.load`. It is frozen if the handle is read-only.

        `options` are `padding_idx`, and for a bag `mode` and `include_last_offset`.
        """
        if unknown := options.keys() - {"padding_idx", "mode", "include_last_offset"}:
            raise TypeError(f"from_table takes no {min(unknown)}: table {table.name!r} keeps its own config.")
        module = cls(table.config.rows, table.config.dim, name=table.name, _table=table, **options)
        return module.requires_grad_(not table.readonly)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "The rows are in a shared table, not in a weight. Read them with state_dict()['weight'], set them with "
                "initializer= or load_state_dict, and freeze them with requires_grad_(False)."
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.table.name!r}{padding}"

    def _ids(self, input: torch.Tensor) -> torch.Tensor:
        ids = (
            input
            if type(input) is torch.Tensor and input.device == self._device
            else torch.as_tensor(input, device=self._device)
        )
        if ids.dtype is torch.int64:
            return ids
        if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
            raise TypeError(f"The ids of table {self.table.name!r} must be integers, not {ids.dtype}.")
        return ids.long()

    def _rows(self, ids: torch.Tensor, padding: int | None = None) -> torch.Tensor:
        return self._look_up(
            [Lookup(self.table, as_array(ids), None, None, None, (*ids.shape, self.embedding_dim), padding)]
        )[0]


class Embedding(_OneTable):
    """`torch.nn.Embedding` over the shared table `name`, which is `.table`. `num_embeddings=None` takes any 64-bit key.

    `optimizer`, `initializer`, `device` and the other options are those of `TableConfig`. As in torch, rows start as
    standard normal. Gradients are always sparse, whatever `sparse` says, and `attach` applies them. Unnamed tables are
    "embedding_0" and so on, in the order in which each process makes them.
    """

    @not_compiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Return the rows of ids of any shape."""
        return self._rows(self._ids(input), self.padding_idx)


class EmbeddingBag(_OneTable):
    """`torch.nn.EmbeddingBag` over a shared table. `mode` is "sum", "mean" or "max"; the rest is as in `Embedding`."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}.")
        super().__init__(num_embeddings, embedding_dim, **{"combiner": None if mode == "max" else mode, **options})
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @not_compiled
    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return a row for each bag: each row of a 2-D `input`, or each run of a 1-D one that `offsets` starts."""
        ids, weights = self._ids(input), per_sample_weights
        bounds = self._bounds(ids, offsets)
        if weights is not None:
            if self.mode != "sum":
                raise NotImplementedError(f"per_sample_weights needs mode='sum', not {self.mode!r}.")
            if weights.shape != ids.shape:
                raise ValueError(f"per_sample_weights has shape {tuple(weights.shape)}, but input {tuple(ids.shape)}.")
            weights = weights.to(self._device).reshape(-1)
        ids = ids.reshape(-1)
        needs_rows = self.mode == "max" or (weights is not None and weights.requires_grad and torch.is_grad_enabled())
        if needs_rows or self.padding_idx is not None:
            checked_offsets(bounds.cpu(), len(ids))  # before the table has seen them
        if self.padding_idx is not None:
            kept = ids != self.padding_idx
            bounds = torch.nn.functional.pad(kept.cumsum(0), (1, 0))[bounds]
            ids, weights = ids[kept], None if weights is None else weights[kept]
        if needs_rows:
            return self._pooled_by_torch(self._rows(ids), bounds, weights)
        arrays = as_array(ids), as_array(bounds), None if weights is None else as_array(weights)
        return self._look_up([Lookup(self.table, *arrays, self.mode, (len(bounds) - 1, self.embedding_dim))])[0]

    def _bounds(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
        """Offsets with one more entry than there are bags."""
        if ids.ndim == 2 and offsets is None:
            return torch.arange(len(ids) + 1, device=self._device) * ids.shape[1]
        if ids.ndim != 1 or offsets is None:
            raise ValueError(
                f"input must be 1-D with offsets or 2-D without, but has shape {tuple(ids.shape)} "
                f"{'without' if offsets is None else 'with'} offsets."
            )
        starts = torch.as_tensor(offsets, device=self._device)
        if starts.ndim != 1 or (self.include_last_offset and not len(starts)):
            raise ValueError(f"offsets must be 1-D, with an entry for each bag, not of shape {tuple(starts.shape)}.")
        return starts if self.include_last_offset else torch.cat([starts, ids.new_full((1,), len(ids))])

    def _pooled_by_torch(self, rows: torch.Tensor, bounds: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        """These gradients depend on the rows as they were read, which autograd then keeps."""
        return torch.nn.functional.embedding_bag(
            torch.arange(len(rows), device=rows.device),
            rows,
            bounds.to(rows.device, torch.int64),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(rows),
            include_last_offset=True,
        )


def _config(rows: int | None, dim: int, name: str | None, job: JobLike, options: dict[str, Any]) -> TableConfig:
    options.pop("norm_type", None)  # only max_norm uses it
    for option in ("max_norm", "scale_grad_by_freq"):
        if options.pop(option, None):
            raise ValueError(f"{option} is not supported. A table's optimizer has clip_weight_max and clipvalue.")
    options = {option: value for option, value in options.items() if value is not None}
    if isinstance(options.get("dtype"), torch.dtype):
        options["dtype"] = str(options["dtype"]).removeprefix("torch.")
    if name is None:
        name = f"embedding_{next(_unnamed[job_name(job)])}"
    config = TableConfig(rows, dim, name=name, **{"initializer": Normal(1.0), **options})
    with contextlib.suppress(NotFound):  # modules of different modes may share a table
        config = dataclasses.replace(config, combiner=Table.attach(name, job=job).config.combiner)
    return config


def _checked_padding(padding_idx: int | None, rows: int | None) -> int | None:
    """As an int64 id. In a fixed table, a negative one counts from the end."""
    if padding_idx is None:
        return None
    index = operator.index(padding_idx)
    if rows is None:
        return (index + 2**63) % 2**64 - 2**63
    if not -rows <= index < rows:
        raise ValueError(f"padding_idx must lie within the {rows} rows, but is {index}.")
    return index % rows


def _once(table: Table, purpose: str, action: Callable[[], object]) -> None:
    """The first process to come here for this table and purpose does `action`, and the others wait until it has."""
    Segment.open(table.job, "done", f"{table._store.segment.token} {purpose}", 0, initialize=lambda _: action())
