#!/bin/sh
# Runs the GPU suite from this folder: on the real GPUs if there are any, otherwise on the
# simulated driver. Needs no Rust.
#
#   run.sh [--require-hardware] [--no-bench] [TEST FILTER]
#
# GPU_SUITE_TIMEOUT is the seconds that a case may take, 300 by default. The benchmarks get six
# times as long. With no filter, a bundle also runs pytorch/run.sh on a real GPU.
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
no_pytorch="PyTorch's tests were skipped. \`cargo xtask test-torch\` runs them, as does a whole bundle on a real GPU."

devices=$("$here/gpu-list")
echo "$devices"
if echo "$devices" | grep -v Simulated | grep -Eq '^(cuda|rocm):[0-9]'; then
    failed=
    GPU_SUITE_HARDWARE=1 "$here/gpu-suite" "$@" || failed="the suite"
    echo "The GPU suite ran on real hardware. What it reports as ignored was skipped."
    if [ $# = 0 ] && [ -d "$here/pytorch" ]; then
        sh "$here/pytorch/run.sh" || failed="${failed:+$failed and }PyTorch's tests"
    else
        echo "$no_pytorch"
    fi
    if [ -n "$bench" ]; then
        timeout --foreground -s KILL $((6 * ${GPU_SUITE_TIMEOUT:-300})) "$here/gpu-bench" ||
            failed="${failed:+$failed and }the benchmarks"
    fi
    if [ -n "$failed" ]; then
        echo "error: $failed failed" >&2
        exit 1
    fi
elif [ -n "$required" ]; then
    echo "error: --require-hardware was given, and this machine has no real GPU" >&2
    exit 1
else
    unset GPU_SUITE_HARDWARE
    "$here/gpu-suite" "$@"
    echo "The GPU suite ran on the simulated driver, not on hardware. What it reports as ignored was skipped."
    echo "$no_pytorch"
fi
