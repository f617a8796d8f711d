"""Stepping the tables of a model whenever its optimizer steps."""

import functools
import warnings
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ringtable.collectives import Group
from ringtable.shm.current import current_job_name, is_private
from ringtable.tables import replicas
from ringtable.tables.batch import Part, update_many
from ringtable.tables.table import Table
from ringtable.torch import backend, state
from ringtable.torch.recording import TableModule
from ringtable.torch.tensors import as_array, on_current_stream

_STATE_KEY = "ringtable"


def attach(
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module,
    *,
    group: Group | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> None:
    """Make `optimizer.step()` also step each table of `model` once, by that table's own optimizer.

    With `group` the step is a collective that applies the mean of the ranks' gradients, as DistributedDataParallel
    does. Without, each process applies its own at its own pace. `model` may be inside DistributedDataParallel.

    From now on a table's rate rises and falls in proportion to that of the parameter group that holds its module's
    parameters, so make schedulers after this call. The optimizer's state dict gains the tables' optimizer state.
    Pass `scaler` if one scales the loss.
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or not isinstance(model, torch.nn.Module):
        given = f"{type(optimizer).__name__} and {type(model).__name__}"
        raise TypeError(f"attach takes a torch optimizer and then a module, not {given}.")
    if not isinstance(group, Group | None):
        raise TypeError(f"group must be a ringtable group, such as rt.init(), not {group!r}.")
    stepper = _Stepper(optimizer, _table_modules(model), group, scaler)
    optimizer.register_step_pre_hook(stepper.before_step)
    optimizer.register_step_post_hook(stepper.after_step)
    optimizer.register_state_dict_post_hook(stepper.save_state)
    optimizer.register_load_state_dict_pre_hook(stepper.load_state)
    # zero_grad(set_to_none=False) leaves no trace in an empty gradient.
    for owner in (optimizer, *model.modules()):
        modules = stepper.modules if owner is optimizer else _table_modules(owner)  # type: ignore[arg-type]
        if modules and not isinstance(owner, TableModule):
            vars(owner)["zero_grad"] = functools.partial(_zero_grad, vars(owner).get("zero_grad"), owner, modules)


def _table_modules(model: torch.nn.Module) -> list[TableModule]:
    return [module for module in model.modules() if isinstance(module, TableModule)]


def _zero_grad(earlier: Any, owner: Any, modules: list[TableModule], *args: Any, **options: Any) -> None:
    for module in modules:
        module.zero_grad()
    (earlier or functools.partial(type(owner).zero_grad, owner))(*args, **options)


class _Stepper:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        modules: list[TableModule],
        group: Group | None,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        if not modules:
            raise ValueError("This model has no Embedding, EmbeddingBag or EmbeddingCollection of ringtable.torch.")
        self.modules, self._group, self._scaler = modules, group, scaler
        self._owners: dict[tuple[str, str], tuple[Table, TableModule]] = {}  # the first module that uses each table
        for module in modules:
            for table in module._tables.values():
                _check_sharing(table, group)
                self._owners.setdefault((table.job, table.name), (table, module))
        # Each module's parameter group and the rate that it began with. Loading a state replaces the groups' dicts.
        self._schedules = {
            id(parameter): (index, float(settings.get("initial_lr", settings.get("lr")) or 0))
            for index, settings in enumerate(optimizer.param_groups)
            for parameter in settings["params"]
        }
        for module in modules:
            module._stepped_by(optimizer)

    def before_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if not _has_closure(args, options):  # first, so that gradients that are refused change nothing
            self._step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if _has_closure(args, options):
            self._step(optimizer)

    def save_state(self, _optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        tables = {table.name: state.slots_of(table) for table, _ in self._owners.values()}
        saved[_STATE_KEY] = saved.get(_STATE_KEY, {}) | tables

    def load_state(self, _optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        for table, _ in self._owners.values():
            if table.name not in saved.get(_STATE_KEY, {}):
                raise ValueError(f"This state has nothing for table {table.name!r}. Load it before calling attach.")
        for table, _ in self._owners.values():
            state.replace_slots(table, saved[_STATE_KEY][table.name])

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        recorded: dict[tuple[str, str], list[Part]] = {key: [] for key in self._owners}
        for module in self.modules:
            for part in module._take_records():
                recorded[part[0].job, part[0].name].append(part)
        # As in torch, a table that nobody has a gradient for does not count a step.
        used = np.array([len(parts) for parts in recorded.values()])
        if self._group is not None:
            self._group.allreduce(used)
        scale = self._scaler.get_scale() if self._scaler else 1.0
        calls: dict[tuple[float | None, torch.device], list[Part]] = {}
        for (table, module), parts, count in zip(self._owners.values(), recorded.values(), used.tolist(), strict=True):
            if count:
                parts = parts if scale == 1 else [(*part[:5], part[5] / scale) for part in parts]
                call = calls.setdefault((self._rate(optimizer, table, module), module._device), [])
                call += parts or [_empty_part(table, module._device)]
        for (lr, device), parts in calls.items():
            with on_current_stream(device):
                update_many(parts, lr, self._group, "mean")

    def _rate(self, optimizer: torch.optim.Optimizer, table: Table, module: TableModule) -> float | None:
        index, first = self._schedules.get(id(module._anchor()), (0, 0.0))
        if module.lr is not None or not first or table.config.optimizer is None:
            return module.lr
        factor = float(optimizer.param_groups[index]["lr"]) / first
        return None if factor == 1 else table.config.optimizer.lr * factor


def _has_closure(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether backward runs inside the step. The first argument is the optimizer."""
    return (args[1] if len(args) > 1 else options.get("closure")) is not None


def _empty_part(table: Table, device: torch.device) -> Part:
    ids = torch.empty(0, dtype=torch.int64, device=device)
    grads = torch.empty(0, table.config.dim, dtype=torch.float32, device=device)
    return table, as_array(ids), None, None, None, as_array(grads)


def _check_sharing(table: Table, group: Group | None) -> None:
    if group is not None and group._job.name != table.job:
        raise ValueError(
            f"Table {table.name!r} is in job {table.job!r}, but the group is in {group._job.name!r}. "
            "Make the model after init_process_group or rt.init, so that all ranks share its tables."
        )
    if group is None:
        replicas.notice(table.job)
        replicas.refuse_update_alone([table])
    if dist.is_initialized() and dist.get_world_size() > 1 and is_private(table.job):
        forked_with_it = dist.get_backend() == backend.NAME and table.job == current_job_name()
        if not forked_with_it:
            warnings.warn(
                f"Table {table.name!r} is private to this rank, so the ranks train separate tables. Make the model "
                "after init_process_group('ringtable'), or give all ranks the same RINGTABLE_JOB.",
                RuntimeWarning,
                stacklevel=4,
            )
