"""What the modules share: lookups whose backward records gradients for `attach` to apply.

Rows are no parameters, or DistributedDataParallel and torch's optimizers would copy and step them. An empty parameter,
the anchor, stands in for them. Autograd follows it, freezing it freezes them, and its gradient goes when theirs do.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ringtable.tables.batch import Part, lookup_many
from ringtable.tables.table import Table
from ringtable.torch import state
from ringtable.torch.tensors import as_array, as_tensor, on_current_stream

_DISCARDS_BEFORE_WARNING = 50  # more than a gradient scaler skips in a row


class Lookup(NamedTuple):
    """A part for `lookup_many`, with the shape of its result. The id `padding` gets no gradient."""

    table: Table
    ids: Any
    offsets: Any
    weights: Any
    combiner: str | None
    shape: tuple[int, ...]
    padding: int | None = None


class TableModule(torch.nn.Module):
    """A module over shared tables. `lr`, unless it is None, replaces the rate of their optimizers and any schedule."""

    def __init__(self, tables: dict[str, Table]) -> None:
        """`tables` maps each table's prefix in the state dict to the table."""
        super().__init__()
        devices = {table.config.device for table in tables.values()}
        if len(devices) > 1:
            raise ValueError(f"One module's tables must be on one device, not {sorted(devices)}. Use one for each.")
        self.lr: float | None = None
        self._tables = tables
        self._device = torch.device(devices.pop())
        self.anchor = torch.nn.Parameter(torch.empty(0, device=self._device))
        self._records: list[Part] = []
        self._stepper: Callable[[], object] | None = None  # a weak reference to the optimizer
        self._discards = 0

    def _anchor(self) -> torch.Tensor:
        """The same as `anchor`, without torch's slow search for an attribute."""
        anchor: torch.Tensor = self._parameters["anchor"]  # type: ignore[assignment]
        return anchor

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_records": [], "_stepper": None}  # type: ignore[no-untyped-call]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the recorded gradients."""
        self._anchor().grad = None
        self._forget_zeroed()

    def _look_up(self, lookups: Sequence[Lookup]) -> Sequence[torch.Tensor]:
        """The results, with the device and dtype that `to` has given this module."""
        anchor = self._anchor()
        if anchor.requires_grad and torch.is_grad_enabled():
            self._forget_zeroed()
            outputs: Sequence[torch.Tensor] = _Recorded.apply(anchor, self, lookups)  # type: ignore[no-untyped-call]
        else:
            outputs = self._read(lookups)
        if anchor.dtype is torch.float32 and anchor.device == self._device:
            return outputs
        return [output.to(anchor) for output in outputs]

    def _read(self, lookups: Sequence[Lookup]) -> tuple[torch.Tensor, ...]:
        with on_current_stream(self._device):
            results = lookup_many([(*lookup[:5], None) for lookup in lookups])
            return tuple(as_tensor(rows.reshape(lookup.shape)) for lookup, rows in zip(lookups, results, strict=True))

    def _record(self, lookups: Sequence[Lookup], grads: Sequence[torch.Tensor | None]) -> None:
        anchor = self._anchor()
        if anchor.grad is None:
            self._forget_zeroed()
            anchor.grad = anchor.detach()
        for (table, ids, offsets, weights, combiner, shape, padding), grad in zip(lookups, grads, strict=True):
            if grad is None:
                continue
            if padding is None:
                values = _copy(grad)  # its memory may be the caller's, or become a parameter's gradient
            else:
                kept = ids != padding
                ids, values = ids[kept], as_array(grad)[kept]
            if offsets is not None and len(shape) != 2:
                values = values.reshape(math.prod(shape[:-1]), shape[-1])
            self._records.append((table, ids, offsets, weights, combiner, values))
        if self._stepper is None or self._stepper() is None or self._discards >= _DISCARDS_BEFORE_WARNING:
            self._discards = 0
            warnings.warn(
                f"The gradients of table {next(iter(self._tables.values())).name!r} are recorded, but nothing applies "
                "them. Call ringtable.torch.attach(optimizer, model) with the optimizer that you step, or freeze the "
                "module with requires_grad_(False).",
                RuntimeWarning,
                stacklevel=1,
            )

    def _forget_zeroed(self) -> None:
        if self._records and self._anchor().grad is None:
            self._records.clear()
            self._discards += 1

    def _stepped_by(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepper = weakref.ref(optimizer)

    def _take_records(self) -> list[Part]:
        self._forget_zeroed()
        records = self._records.copy()
        self._records.clear()
        self._anchor().grad = None
        if self._discards:
            self._discards = 0
        return records

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for own, table in self._tables.items():
            destination.update({prefix + own + key: value for key, value in state.rows_of(table).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        expected: set[str] = set()
        for own, table in self._tables.items():
            keys = {prefix + own + field: field for field in state.fields_of(table)}
            expected |= keys.keys()
            if missing := [key for key in keys if key not in state_dict]:
                missing_keys += missing
                continue
            try:
                state.replace_rows(table, **{field: state_dict[key] for key, field in keys.items()})
            except ValueError as error:
                error_msgs.append(f"{prefix}{own}weight: {error}")
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in expected]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, module: TableModule, lookups: Sequence[Lookup]) -> Any:
        # The caller may refill its buffers before the step.
        ctx.lookups = [
            Lookup(table, _copy(ids), _copy(offsets), _copy(weights), combiner, shape, padding)
            for table, ids, offsets, weights, combiner, shape, padding in lookups
        ]
        ctx.module = module
        ctx.set_materialize_grads(False)
        return module._read(ctx.lookups)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.module._record(ctx.lookups, grads)
        return None, None, None


def _copy(values: Any) -> Any:
    if values is None:
        return None
    if isinstance(values, torch.Tensor):
        return as_array(values.detach().clone(memory_format=torch.contiguous_format))
    return values.copy() if hasattr(values, "copy") else values
