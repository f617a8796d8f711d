"""A seeded click log, for trying the library without a file."""

from typing import Any

import numpy as np
import pyarrow as pa

_USERS, _ITEMS, _TASTES = 1000, 400, 4


def click_log(seed: int, rows: int = 50_000) -> Any:
    """Make an Arrow table in which clicks follow popularity, price, device, and how well an item suits a user."""
    random = np.random.default_rng(seed)
    users, items = (_long_tailed(random, count, rows) for count in (_USERS, _ITEMS))
    tastes, traits = random.normal(0, 0.8, (_USERS, _TASTES)), random.normal(0, 0.8, (_ITEMS, _TASTES))
    devices = random.integers(0, 3, rows)
    prices = random.lognormal(3, 0.7, rows).round(2)
    logits = np.vecdot(tastes[users], traits[items]) + random.normal(0, 0.6, _USERS)[users]
    logits += random.normal(0, 0.8, _ITEMS)[items] + 0.3 * devices - 0.6 * np.log(prices)
    return pa.table(
        {
            "user_id": random.integers(0, 2**64, _USERS, np.uint64)[users],
            "item_id": np.char.add("item-", items.astype(str)),
            "device": np.array(["desktop", "tablet", "phone"])[devices],
            "price": prices,
            "click": (random.logistic(size=rows) < logits).astype(np.int8),
        }
    )


def _long_tailed(random: np.random.Generator, count: int, size: int) -> Any:
    weights = 1 / (np.arange(count) + 10)
    return random.choice(count, size, p=weights / weights.sum())
