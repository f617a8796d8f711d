"""The loop that every worker runs.

Training goes in rounds: an epoch, or a part of a long one. After each, the validation rows decide whether this is the
best model so far, how strong the next round's penalties are, and when to stop. A round depends on nothing but the
state before it and the seed, so a run that resumes from a checkpoint ends with the same bits.

In sync mode the workers split every batch and step together: one collective table update, and one allreduce of the
dense gradients. In async mode each steps at its own pace, on the same table and the same dense parameters.
"""

import math
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import ringtable as rt
from ringtable.recipes.dataset import Dataset, Floats, Indices
from ringtable.recipes.model import Model, examples_per_call
from ringtable.recipes.state import Settings, State

ROW_RATE, DENSE_RATE, FIRST_ACCUMULATOR = 0.2, 0.005, 0.1  # of Adagrad
_ROUND_EXAMPLES = 2_000_000
_STEPS_PER_EPOCH = 100  # at least, unless batches would be tiny
_PATIENCE = 5  # rounds; the loss may stand still for a few before the factors find their directions
_LEAST_IMPROVEMENT = 1e-4  # of the validation loss
_ROWS_PER_COPY = 1 << 15


@dataclass(frozen=True)
class Splits:
    """Which examples serve which purpose. Test examples are only ever scored, once."""

    data: Dataset
    train: Indices
    validation: Indices
    test_data: Dataset
    test: Indices


def train(group: rt.Group, settings: Settings, splits: Splits, state: State, save: str | None) -> dict[str, Any]:
    """Train until validation stops improving, then score the best model on the test examples."""
    tqdm.set_lock(threading.RLock())  # its own lock is a named semaphore, which a killed run would leave behind
    np.empty(30 << 20, np.uint8)  # once glibc has freed a block this large, it reuses a step's arrays between steps
    with threadpool_limits(1):  # so that no bit depends on the number of cores
        trainer = Trainer(group, settings, splits, state)
        if save and trainer.finished():  # a run that had ended, resumed into another folder
            state.save(save, group)
        while not trainer.finished():
            trainer.train_round()
            trainer.validate()
            if save:
                state.save(save, group)
        return trainer.report()


class Trainer:
    """One worker's part in a run."""

    def __init__(self, group: rt.Group, settings: Settings, splits: Splits, state: State) -> None:
        self.group, self.settings, self.splits, self.state = group, settings, splits, state
        self.model = Model(state.architecture)
        self.sync = settings.mode == "sync"
        if self.sync:  # each worker keeps its own copy of the dense parameters, and all copies stay equal
            state.dense, state.dense_accumulators = state.dense.copy(), state.dense_accumulators.copy()
        self.dense_gradients = group.zeros(len(state.dense), "float32")
        examples = len(splits.train)
        self.rounds_per_epoch = math.ceil(examples / _ROUND_EXAMPLES)
        largest = group.size * examples_per_call(splits.data)
        self.batch_size = settings.batch_size or min(max(examples // _STEPS_PER_EPOCH, 16), largest)
        self.own_keys = self.share(state.table.keys()).copy()
        self.samples, self.seconds, self.running_loss = 0, 0.0, math.nan

    def share(self, items: Any) -> Any:
        """This worker's part of an array."""
        return np.array_split(items, self.group.size)[self.group.rank]

    def finished(self) -> bool:
        """Whether the epochs, or the patience, have run out."""
        progress = self.state.progress
        return progress.rounds >= min(self.settings.epochs * self.rounds_per_epoch, progress.best_round + _PATIENCE)

    def train_round(self) -> None:
        """Take one step for each batch of the next round."""
        began = time.perf_counter()
        epoch, part = divmod(self.state.progress.rounds, self.rounds_per_epoch)
        random = np.random.default_rng([self.settings.seed, epoch + 1, part])
        examples = random.permutation(self.splits.train[part :: self.rounds_per_epoch])
        hidden = True if self.group.rank else None  # None hides the bar unless this is a terminal
        label = f"epoch {epoch + 1}"
        with tqdm(
            desc=label, total=len(examples), unit=" samples", unit_scale=True, leave=False, disable=hidden
        ) as bar:
            losses = []
            for start in range(0, len(examples), self.batch_size):
                batch = examples[start : start + self.batch_size]
                own = batch[self.group.rank :: self.group.size]
                outputs = self.step(own)
                if self.group.rank == 0 and start % (4 * self.batch_size) == 0:
                    losses.append(self.state.objective.loss(outputs, self.splits.data.labels[own]))
                    bar.set_postfix_str(f"loss {losses[-1]:.4f}", refresh=False)
                bar.update(len(batch))
        self.group.barrier()
        self.running_loss = sum(losses) / max(len(losses), 1)
        self.samples += len(examples)
        self.seconds += time.perf_counter() - began

    def step(self, examples: Indices) -> Floats:
        """Learn from this worker's part of a batch, and return the outputs that it had before."""
        state, data, gradients = self.state, self.splits.data, self.dense_gradients
        forward = self.model.forward(state.table, state.dense, data.batch(examples))
        outputs: Floats = forward.terms.sum(axis=1)
        errors = state.objective.errors(outputs, data.labels[examples])
        row_gradients = self.model.backward(state.dense, forward, errors, state.progress.penalties, gradients)

        state.table.update(forward.batch.keys, row_gradients, group=self.group if self.sync else None)
        if self.sync:
            self.group.allreduce(gradients)
        # The sum is made aside, so that in async mode another worker's write cannot take this gradient out of it.
        accumulators = state.dense_accumulators + gradients * gradients
        state.dense_accumulators[:] = accumulators
        state.dense -= DENSE_RATE * gradients / np.sqrt(accumulators)
        return outputs

    def validate(self) -> None:
        """Judge the round: keep the model if it is the best, and adjust the penalties."""
        state, progress, splits = self.state, self.state.progress, self.splits
        own_terms = self.model.terms(state.table, state.dense, splits.data, self.share(splits.validation))
        terms = self.group.allgather(own_terms)
        blend, loss = state.objective.fit_blend(terms, splits.data.labels[splits.validation])
        progress.rounds += 1
        if loss < progress.best_loss * (1 - _LEAST_IMPROVEMENT):
            progress.best_round, progress.best_loss, progress.blend = progress.rounds, loss, blend
            state.best_dense = state.dense.copy()
            for start in range(0, len(self.own_keys), _ROWS_PER_COPY):
                keys = self.own_keys[start : start + _ROWS_PER_COPY]
                state.best_table.put(keys, state.table.lookup(keys))
        # A term that the validation rows would shrink is overfitting, so its penalty rises; otherwise it falls.
        for term, slope in enumerate(blend[1:3]):
            change = math.exp(np.clip(2 * (1 - slope), -0.5, 0.7))
            progress.penalties[term] = float(np.clip(progress.penalties[term] * change, 1e-3, 1e2))
        self.group.barrier()  # nobody trains on while another still copies
        if self.group.rank == 0:
            print(
                f"epoch {progress.rounds / self.rounds_per_epoch:<4.3g} loss {self.running_loss:.4f}  "
                f"validation {loss:.4f}{'*' if progress.best_round == progress.rounds else ' '} "
                f"{self.samples / self.seconds:>10,.0f} samples/s",
                file=sys.stderr,
                flush=True,
            )

    def report(self) -> dict[str, Any]:
        """Score the best model, and the constant prediction that any model should beat."""
        state, splits, examples = self.state, self.splits, self.share(self.splits.test)
        terms = self.model.terms(state.best_table, state.best_dense, splits.test_data, examples)
        labels, objective = splits.test_data.labels[examples], state.objective
        return {
            **objective.scores(labels, objective.predict(terms, state.progress.blend), self.group),
            "baseline": objective.scores(labels, np.full(len(labels), objective.mean), self.group),
            "train_rows": len(splits.train) + len(splits.validation),
            "test_rows": len(splits.test),
            "samples_per_s": self.samples / self.seconds if self.samples else 0.0,
            "epochs": state.progress.rounds / self.rounds_per_epoch,
            "best_epoch": state.progress.best_round / self.rounds_per_epoch,
        }
