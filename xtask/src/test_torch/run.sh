#!/bin/sh
# Runs the tests of PyTorch and CuPy from this folder. Needs no Rust and no network.
#
#   run.sh [--require-pytorch] [PYTEST OPTION]...
#
# PYTHON is an interpreter that has NumPy and PyTorch in its CUDA build, python3 by default.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3} required=
if [ "${1-}" = --require-pytorch ]; then
    required=yes
    shift
fi
export PYTHONPATH="$here/packages${PYTHONPATH:+:$PYTHONPATH}"

if ! "$python" -c '
import sys, numpy, torch
if sys.version_info < (3, 11) or not (torch.version.cuda and torch.cuda.is_available()):
    sys.exit(f"PyTorch {torch.__version__} on Python {sys.version} will not do")
print("PyTorch", torch.__version__, "on", torch.cuda.get_device_name())'; then
    echo "PyTorch's tests were skipped: set PYTHON to Python 3.11 or later, with NumPy and a PyTorch that finds a CUDA device."
    [ -z "$required" ]
    exit
fi
# Another plugin might start CUDA, and then no test could fork.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec "$python" -m pytest -q -rsfE --capture=no -p no:cacheprovider \
    --rootdir "$here" "$here/tests" "$@"
