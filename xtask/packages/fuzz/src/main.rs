//! A libFuzzer program for the parser that `MEMORY_FUZZ_PARSER` names.
#![no_main]

use std::sync::LazyLock;

use fuzz::Run;

static RUN: LazyLock<Run> = LazyLock::new(Run::from_environment);

libfuzzer_sys::fuzz_target!(|input: &[u8]| RUN.check(input));
