//! The pages of the manual, as doctests.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));

#[cfg(test)]
mod tests {
    #[test]
    fn the_worked_example_is_the_backend_that_test_install_runs() {
        let backend = include_str!("../../../standalone/outside/src/card.rs");
        let (_title, code) = backend.split_once("\n\n").unwrap();
        assert!(include_str!("../../../../docs/extending.md").contains(code));
        assert!(backend.lines().count() <= 100);
    }
}
