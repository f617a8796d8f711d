import numpy as np
import pytest

from tests.chaos import director, model


def test_kills_and_stops_tear_lose_block_and_leak_nothing(tmp_path):
    tally = director.run(60, 1, tmp_path)
    assert tally["kills"] == 60 and tally["stops"] and tally["lanes cut exactly between calls"]
    assert all(tally[f"kills of a {role.split()[0]}"] for role in director.ODDS)


@pytest.mark.parametrize(("columns", "value", "fault"), [(4, 6, "torn"), ([1, 4], 4, "lost"), ([1, 4], 7, "doubled")])
def test_the_checks_notice_a_fault(columns, value, fault):
    values, done, begun = np.full((model.HOT_ROWS, 2 * model.LANES), 5), [5] * model.LANES, [6] * model.LANES
    model.check_lanes(values, model.HOT_NUMBERS, done, begun)
    values[3, columns] = value
    with pytest.raises(AssertionError, match=fault):
        model.check_lanes(values, model.HOT_NUMBERS, done, begun)
