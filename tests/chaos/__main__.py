"""A long run of the chaos test: `python -m tests.chaos --kills 1000`."""

import argparse
import tempfile
import time
from pathlib import Path

from tests.chaos import director

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        tally = director.run(options.kills, options.seed, Path(folder))
    for name, count in sorted(tally.items()):
        print(f"{count:>12,}  {name}")
    print(f"Every check passed, in {time.monotonic() - start:.0f} s.")
