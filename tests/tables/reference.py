"""Tables in plain NumPy and float64, written from the documentation, and small helpers."""

import contextlib
import itertools

import numpy as np

import ringtable as rt
from ringtable import _native

_numbers = itertools.count()
ZEROS = rt.initializers.Constant(0)


def make(rows, dim, optimizer=None, name=None, **options):
    return rt.Table(rt.TableConfig(rows, dim, name=name or f"t{next(_numbers)}", optimizer=optimizer, **options))


def counter(rows, dim, **options):
    """A table in which a gradient of -1 adds 1."""
    return make(rows, dim, rt.optim.SGD(lr=1), initializer=ZEROS, **options)


def add_one(table, ids, **options):
    table.update(ids, np.full((*np.shape(ids), table.config.dim), -1, np.float32), **options)


def state_of(table):
    keys = table.keys()
    slots = {name: slot.tobytes() for name, slot in table.slots(keys).items()}
    return keys.tolist(), table.lookup(keys).tobytes(), slots, table.version


@contextlib.contextmanager
def threads(count):
    _native.set_table_threads(count)
    try:
        yield
    finally:
        _native.set_table_threads(0)


def pooling_matrix(count, offsets, weights, combiner):
    """The linear map from the rows of the ids to the bags."""
    matrix = np.zeros((len(offsets) - 1, count))
    for bag, (first, last) in enumerate(itertools.pairwise(offsets)):
        w = np.ones(last - first) if weights is None else np.asarray(weights[first:last], float)
        divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt((w * w).sum())}[combiner]
        matrix[bag, first:last] = w / divisor if divisor else 0
    return matrix


class Reference:
    def __init__(self, optimizer, weights):
        self.o, self.w, self.t = optimizer, np.array(weights, float), 0
        first = getattr(optimizer, "initial_accumulator_value", 0.0)
        shape = self.w.shape[:1] if isinstance(optimizer, rt.optim.RowwiseAdagrad) else self.w.shape
        self.a, self.m = np.full(shape, first), np.zeros(shape)

    def slots(self):
        return {
            "SGD": {},
            "Adagrad": {"accumulators": self.a},
            "RowwiseAdagrad": {"accumulators": self.a},
            "AdagradMomentum": {"accumulators": self.a, "momenta": self.m},
            "FTRL": {"accumulators": self.a, "linears": self.m},
            "Adam": {"velocities": self.a, "momenta": self.m},
        }[type(self.o).__name__]

    def update(self, ids, grads, lr=None):
        self.t += 1
        steps = list(zip(ids, np.asarray(grads, float), strict=True))
        if self.o.use_gradient_accumulation:
            total = np.zeros_like(self.w)
            np.add.at(total, np.asarray(ids, int), grads)
            steps = [(i, total[i]) for i in (set(ids) if getattr(self.o, "lazy_adam", True) else range(len(total)))]
        for i, g in steps:
            self._step(i, g, self.o.lr if lr is None else lr)

    def _step(self, i, g, lr):
        o = self.o
        if o.clipvalue is not None:
            g = np.clip(g, *(o.clipvalue if isinstance(o.clipvalue, tuple) else (-o.clipvalue, o.clipvalue)))
        decay = (o.weight_decay_factor or 0) * (lr if o.multiply_weight_decay_factor_by_learning_rate else 1)
        rule = getattr(self, type(o).__name__.lower())
        w, self.a[i], self.m[i] = rule(o, self.w[i] * (1 - decay), g, self.a[i], self.m[i], lr)
        self.w[i] = np.clip(w, o.clip_weight_min, o.clip_weight_max)

    def sgd(self, o, w, g, a, m, lr):
        return w - lr * g, a, m

    def adagrad(self, o, w, g, a, m, lr):
        a = a + g * g
        return w - lr / (1 + (self.t - 1) * o.lr_decay) * g / (np.sqrt(a) + o.epsilon), a, m

    def rowwiseadagrad(self, o, w, g, a, m, lr):
        a = a + np.mean(g * g)
        return w - lr * g / (np.sqrt(a) + o.epsilon), a, m

    def adagradmomentum(self, o, w, g, a, m, lr):
        a = a + g * g if o.beta2 == 1 else o.beta2 * a + (1 - o.beta2) * g * g
        p = g * (a + o.epsilon) ** (-1 / o.exponent)
        m = o.momentum * m + p
        return w - lr * (o.momentum * m + p if o.use_nesterov else m), a, m

    def ftrl(self, o, w, g, a, z, lr):
        q, k, after = -o.learning_rate_power, lr if o.multiply_linear_by_learning_rate else 1, a + g * g
        z = z + k * (g - (after**q - a**q) * w / lr)
        l1, l2 = o.l1_regularization_strength, o.l2_regularization_strength
        return (np.clip(z, -k * l1, k * l1) - z) / (k * ((after**q + o.beta) / lr + 2 * l2)), after, z

    def adam(self, o, w, g, v, m, lr):
        m, v = o.beta_1 * m + (1 - o.beta_1) * g, o.beta_2 * v + (1 - o.beta_2) * g * g
        if o.bias_correction:
            lr *= np.sqrt(1 - o.beta_2**self.t) / (1 - o.beta_1**self.t)
        return w - lr * m / (np.sqrt(v + o.epsilon**2) if o.sum_inside_sqrt else np.sqrt(v) + o.epsilon), v, m


OPTIMIZERS = [
    rt.optim.SGD(lr=0.1),
    rt.optim.SGD(lr=0.1, weight_decay_factor=0.5, multiply_weight_decay_factor_by_learning_rate=True),
    rt.optim.Adagrad(lr=0.1),
    rt.optim.Adagrad(lr=0.1, epsilon=0.01, initial_accumulator_value=0, lr_decay=0.3),
    rt.optim.Adagrad(lr=0.1, use_gradient_accumulation=False),
    rt.optim.RowwiseAdagrad(lr=0.1),
    rt.optim.RowwiseAdagrad(lr=0.1, clipvalue=(0.25, None), weight_decay_factor=0.05),
    rt.optim.AdagradMomentum(lr=0.1, momentum=0.9, use_nesterov=True, exponent=3, epsilon=0.01),
    rt.optim.AdagradMomentum(lr=0.1, momentum=0.5, beta2=0.9, epsilon=0.01, clip_weight_min=-0.2, clip_weight_max=0.3),
    rt.optim.FTRL(lr=0.1, l1_regularization_strength=0.2, l2_regularization_strength=0.1, beta=0.3),
    rt.optim.FTRL(lr=0.1, learning_rate_power=-0.3, multiply_linear_by_learning_rate=True),
    rt.optim.Adam(lr=0.1, epsilon=0.01, clipvalue=0.5),
    rt.optim.Adam(lr=0.1, epsilon=0.01, bias_correction=True, sum_inside_sqrt=False),
]
