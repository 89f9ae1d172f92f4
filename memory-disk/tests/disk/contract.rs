use memory_core::conformance;
use memory_disk::*;
#[test]
fn conforms() {
    conformance::check(DiskBackend::new(env!("CARGO_TARGET_TMPDIR")).unwrap()).unwrap();
}
