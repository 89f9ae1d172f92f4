//! What must hold of each of our parsers, whatever its input.
//!
//! A check panics if it finds a fault, and otherwise says whether the parser accepted the input.

mod limits;
mod machine;
mod telemetry;
mod traces;

use std::env;

use limits::Limits;

type Check = fn(&[u8]) -> bool;

/// Each has a folder of the same name in `seeds/`.
const PARSERS: [(&str, Check); 6] = [
    ("csv", traces::csv),
    ("jsonl", traces::json_lines),
    ("pickle", traces::pickle),
    ("sizes", telemetry::sizes),
    ("snapshot", telemetry::snapshot),
    ("sysfs", machine::tree),
];

/// One parser's check, under limits on memory and CPU time.
#[derive(Debug)]
pub struct Run {
    check: Check,
    limits: Limits,
}

impl Run {
    /// Reads `MEMORY_FUZZ_PARSER`, and `MEMORY_FUZZ_CPU_SECONDS` if it is set.
    pub fn from_environment() -> Self {
        let name = env::var("MEMORY_FUZZ_PARSER").unwrap_or_default();
        let found = PARSERS.into_iter().find(|(known, _)| *known == name);
        let seconds = env::var("MEMORY_FUZZ_CPU_SECONDS").ok();
        Self {
            check: found.expect("MEMORY_FUZZ_PARSER names a parser").1,
            limits: Limits::enforce(seconds.map(|text| text.parse().expect("a number of seconds"))),
        }
    }

    /// Panics if the parser gets `input` wrong.
    pub fn check(&self, input: &[u8]) {
        self.limits.count_input();
        (self.check)(input);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    /// From seeds that are refused, the fuzzer would explore only the error messages.
    #[test]
    fn every_parser_has_seeds_and_accepts_them() {
        for (name, check) in super::PARSERS {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("seeds")
                .join(name);
            for seed in fs::read_dir(folder).unwrap() {
                let path = seed.unwrap().path();
                assert!(check(&fs::read(&path).unwrap()), "{path:?}");
            }
            assert!(!check(b"\xff"), "{name}");
        }
    }
}
