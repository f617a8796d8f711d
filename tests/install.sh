#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel built through the sdist and from a git URL, and trains.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$root" source
"$root/.venv/bin/python" -m build --outdir dist source >build.log || { cat build.log; exit 1; }
for package in dist/*.whl "git+file://$work/source"; do
  "$root/.venv/bin/python" -m venv --clear env
  env/bin/pip install -q "$package"
  env/bin/ringtable train -n 2 --epochs 1 --json | grep '"auc"'
done
