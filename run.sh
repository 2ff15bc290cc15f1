#!/usr/bin/env bash
# bash run.sh [flags]   set up what is missing, then train. The flags go to `msarl.py train`.
# bash run.sh test      run ruff, mypy and pytest. Further arguments go to pytest.
# PYTHON=path           chooses the interpreter. It is left alone: what it lacks goes into .venv.
# FRESH_TORCH=1         rebuilds .venv with a torch of its own that suits the driver and the card.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-$(command -v python3 || command -v python || true)}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
  echo "run.sh: Python 3.10 or later is needed; name one with PYTHON=path" >&2
  exit 1
fi
python=$("$python" "$root/scripts/install.py" "$@")

if [ "${1:-}" = test ]; then
  cd "$root"
  "$python" -m ruff check .
  "$python" -m mypy . --exclude '^(tests|build|dist|runs|shared)/'
  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec "$python" -m pytest -q -p xdist.plugin -n 2 "${@:2}"
fi
exec "$python" "$root/msarl.py" train "$@"
