import numpy as np
import pytest

import ringtable as rt


@pytest.mark.parametrize("rows", [5, None])
def test_an_id_given_three_times_takes_one_step_of_dense_adagrad(job, rows):
    table = rt.Table(rt.TableConfig(rows, 2, name="t", optimizer=rt.optim.Adagrad(lr=0.5)))
    weights, grads, dense = table.lookup(range(5)), np.float32([[1, 2], [3, -4], [5, 6]]), np.zeros((5, 2))
    np.add.at(dense, [3, 3, 3], grads)
    table.update([3, 3, 3], grads)
    np.testing.assert_allclose(table.lookup(range(5)), weights - 0.5 * dense / np.sqrt(0.1 + dense**2), atol=1e-6)
