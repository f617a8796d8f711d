import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ringtable as rt
from tests.collectives.pool import outcomes, run

METRICS = [rt.metrics.auc, rt.metrics.logloss, rt.metrics.rmse]


def score(group, metrics, labels, scores):
    return [metric(labels[group.rank], scores[group.rank], group=group) for metric in metrics]


@given(
    rows=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0.1, 0.25, 0.5, 0.9])), max_size=40),
    cuts=st.lists(st.integers(0, 42), max_size=3).map(sorted),
)
def test_metrics_match_their_definitions_however_rows_are_divided(rows, cuts):
    rows = [(0, 0.5), (1, 0.25), *rows]
    wins = [(p > n) + (p == n) / 2 for high, p in rows if high for low, n in rows if not low]
    want = [
        sum(wins) / len(wins),
        -sum(math.log(p if label else 1 - p) for label, p in rows) / len(rows),
        math.sqrt(sum((label - p) ** 2 for label, p in rows) / len(rows)),
    ]
    labels, scores = zip(*rows, strict=True)

    assert [metric(labels, scores) for metric in METRICS] == pytest.approx(want, rel=1e-12)
    for got in run(len(cuts) + 1, score, METRICS, np.split(np.array(labels), cuts), np.split(np.array(scores), cuts)):
        assert got == pytest.approx(want, rel=1e-12)


def test_logloss_of_a_certain_mistake_is_finite():
    assert 30 < rt.metrics.logloss([1, 0], np.array([0, 1], np.float32)) < 40


@pytest.mark.parametrize(
    ("metric", "labels", "scores", "words"),
    [
        (rt.metrics.auc, [1, 1], [0.1, 0.2], "both labels"),
        (rt.metrics.auc, [0, 2], [0.1, 0.2], "row 1 has 2"),
        (rt.metrics.auc, [0, 1], [0.1, math.nan], "row 1 has nan"),
        (rt.metrics.logloss, [0, 1], [0.1, 3.0], "sigmoid"),
        (rt.metrics.rmse, [0, 1], [0.1], "one score per label"),
        (rt.metrics.rmse, [], [], "at least one row"),
    ],
)
def test_metrics_refuse_what_has_no_score(metric, labels, scores, words):
    with pytest.raises(ValueError, match=words):
        metric(labels, scores)


def test_bad_rows_on_one_rank_raise_on_all():
    for error in outcomes(2, score, [rt.metrics.auc], [[0, 1], [7]], [[0.1, 0.2], [0.3]]):
        assert isinstance(error, ValueError)
        assert "row 0 has 7" in str(error)
