"""Downpour's rules as plain Python, and short ways to make tables and records."""

import json
import math

import numpy as np
import pytest

import ringtable as rt
from tests import support

f32 = np.float32


def golden(name):
    vectors = json.loads((support.GOLDEN / f"{name}.json").read_text())
    tolerance = {"rtol": vectors["rtol"], "atol": vectors["atol"]}
    return pytest.mark.parametrize(
        ("case", "tolerance"), [pytest.param(c, tolerance, id=c["name"]) for c in vectors["cases"]]
    )


def sparse_table(table_id=0, **settings):
    return rt.downpour.Server().add_sparse_table(table_id, **settings)


def show(table, keys, shows=1, clicks=0, grad=0.5):
    records = np.full((len(keys), 4 + table.config.embedx_dim), grad, f32)
    records[:, 0], records[:, 1], records[:, 2] = 0, shows, clicks
    table.push(keys, records)


def plain(rows):
    return {key: list(map(float, row)) for key, row in rows.items()}


def assert_rows(actual, expected, rtol=1e-5, atol=1e-6):
    assert sorted(actual) == sorted(expected)
    for key, row in expected.items():
        assert len(actual[key]) == len(row), key
        np.testing.assert_allclose(actual[key], row, rtol=rtol, atol=atol, err_msg=f"key {key}")


class Sparse:
    """For an `initial_range` of 0."""

    def __init__(self, config):
        self.config, self.rows = config, {}

    def score(self, shows, clicks):
        return (f32(shows) - f32(clicks)) * f32(self.config.nonclk_coeff) + f32(clicks) * f32(self.config.click_coeff)

    def bounded(self, value):
        return min(max(value, self.config.weight_bounds[0]), self.config.weight_bounds[1])

    def step(self, values, g2sum, grads):
        rate = self.config.learning_rate * math.sqrt(self.config.initial_g2sum / (self.config.initial_g2sum + g2sum))
        stepped = [self.bounded(value - rate * grad) for value, grad in zip(values, grads, strict=True)]
        return [*stepped, g2sum + sum(grad**2 for grad in grads) / len(grads)]

    def push(self, keys, records):
        for key, (slot, shows, clicks, *grads) in zip(keys, records.tolist(), strict=True):
            row = self.rows.setdefault(key, [0, 0, f32(0), f32(0), f32(0), self.bounded(0), 0])
            row[:5] = slot, 0, row[2] + self.score(shows, clicks), row[3] + f32(shows), row[4] + f32(clicks)
            grads = [grad / shows if self.config.show_scale else grad for grad in grads]
            row[5:7] = self.step(row[5:6], row[6], grads[:1])
            if len(row) > 7:
                row[7:] = self.step(row[7:-1], row[-1], grads[1:])
            elif self.score(*row[3:5]) >= self.config.embedx_threshold:
                row += [self.bounded(0)] * self.config.embedx_dim + [0]

    def shrink(self):
        for key, row in list(self.rows.items()):
            row[3:5] = (count * f32(self.config.show_click_decay_rate) for count in row[3:5])
            if self.score(*row[3:5]) < self.config.delete_threshold or row[1] > self.config.delete_after_unseen_days:
                del self.rows[key]


def adam(config, weights, pushes):
    weights, steps, squares, momenta = weights.astype(np.float64), 0, 0, 0
    for grads in pushes:
        steps = config.ada_decay_rate * steps + 1
        squares = config.ada_decay_rate * squares + grads.astype(np.float64) ** 2
        momenta = config.mom_decay_rate * momenta + (1 - config.mom_decay_rate) * grads
        scale = steps * (1 + config.ada_epsilon) / (squares + steps * config.ada_epsilon)
        weights -= config.learning_rate * momenta * np.sqrt(scale)
    return weights
