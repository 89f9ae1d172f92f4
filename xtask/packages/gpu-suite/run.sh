#!/bin/sh
# Runs the GPU suite from this folder: on the real GPUs if there are any, otherwise on the
# simulated driver. Needs no Rust.
#
#   run.sh [--require-hardware] [--no-bench] [TEST FILTER]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
required= bench=yes
while :; do
    case ${1-} in
        --require-hardware) required=yes ;;
        --no-bench) bench= ;;
        *) break ;;
    esac
    shift
done
export GPU_SUITE_REPLAY="$here/memory-replay" GPU_SUITE_BENCH="$here/gpu-bench"

devices=$("$here/gpu-list")
echo "$devices"
if echo "$devices" | grep -v Simulated | grep -Eq '^(cuda|rocm):[0-9]'; then
    GPU_SUITE_HARDWARE=1 "$here/gpu-suite" "$@"
    echo "The GPU suite ran on real hardware. What it reports as ignored was skipped."
    [ -z "$bench" ] || "$here/gpu-bench"
elif [ -n "$required" ]; then
    echo "error: --require-hardware was given, and this machine has no real GPU" >&2
    exit 1
else
    unset GPU_SUITE_HARDWARE
    "$here/gpu-suite" "$@"
    echo "The GPU suite ran on the simulated driver, not on hardware. What it reports as ignored was skipped."
fi
