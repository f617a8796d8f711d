"""Run every benchmark, or those named, then write the performance page. `python -m perf.page` only writes it."""

import subprocess
import sys

from perf import page


def main() -> None:
    names = sys.argv[1:] or [name for name in page.BENCHMARKS if name != "gpu"]
    failed = [name for name in names if subprocess.run([sys.executable, "-m", f"perf.{name}"]).returncode]
    page.main()
    if failed:
        sys.exit(f"These benchmarks failed, and the page keeps their stored figures: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
