import json
import subprocess
import sys

from tests import support


def test_the_example_is_within_a_hundredth_of_logistic_regression_on_frappe():
    train, test = (support.data_file(f"frappe/frappe.{name}.libfm.gz") for name in ("validation", "test"))
    command = [sys.executable, support.ROOT / "examples" / "downpour.py", train, test]
    example = subprocess.run(command, capture_output=True, text=True, timeout=support.DEADLINE)
    baseline = support.run_cli("train", train, "--test", test, "--model", "lr", "--json")
    assert example.returncode == baseline.returncode == 0, example.stderr + baseline.stderr
    assert float(example.stdout.rpartition("AUC")[2]) >= json.loads(baseline.stdout)["auc"] - 0.01
