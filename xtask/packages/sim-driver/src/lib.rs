//! A strict stand-in for `libcuda`, `libamdhip64` and `libnvidia-ml`.
//!
//! One device `model` sits behind three thin fronts. Wherever the vendors' documentation allows
//! a choice, the model takes the one that is least forgiving to its caller. It is started and
//! steered through `sim-harness`; `docs/gpu-testing.md` lists what it checks.

mod alike;
mod call;
mod cards;
mod control;
mod cuda;
mod error;
mod hip;
mod model;
mod nvml;
mod os;
mod pointer;
mod pose;
mod report;
