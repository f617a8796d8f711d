"""Runs the commands as a user does."""

import json
import re
import sys

import numpy as np

from tests import support

TRAIN = [sys.executable, "-m", "ringtable", "train"]


def train(*args):
    result = support.run_cli("train", *args, "--json")
    assert result.returncode == 0, result.stderr
    assert support.files_of(re.search(r"^job: +(\S+)", result.stderr, re.MULTILINE)[1]) == []
    return json.loads(result.stdout), result.stderr


def refusal(*args):
    result = support.run_cli(*args)
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def predictions(directory, file):
    result = support.run_cli("predict", directory, file)
    assert (result.returncode, result.stderr) == (0, "")
    return np.array(result.stdout.splitlines(), float)
