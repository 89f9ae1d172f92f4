//! Sizes and budgets as text and as JSON.

use memory_core::ErrorKind;
use memory_telemetry::{MemoryBudget, MemoryResource, Percent, parse_size};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::rig::{GIB, MIB};

fn share(percent: f64) -> Percent {
    Percent::new(percent).unwrap()
}

#[test]
fn c7_sizes_take_decimal_and_binary_units_in_any_case() {
    for (text, bytes) in [
        ("512m", 512 * MIB),
        ("250Mi", 250 * MIB),
        ("1.5 GB", 1_500_000_000),
        ("32GiB", 32 * GIB),
        (" 2 tib ", 2 << 40),
        ("1T", 1 << 40),
        ("1tb", 1_000_000_000_000),
        ("3KB", 3000),
        ("3k", 3072),
        (".5K", 512),
        ("0.1K", 102),
        ("4.35 MB", 4_350_000),
        ("7 B", 7),
        ("18446744073709551615", u64::MAX),
    ] {
        assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        assert_eq!(text.parse().ok(), Some(MemoryBudget::Bytes(bytes)));
    }
    assert_eq!(parse_size("0").unwrap(), 0);
}

#[test]
fn c7_shares_are_of_the_total_unless_they_say_otherwise() {
    for (text, budget) in [
        ("AUTO", MemoryBudget::Auto),
        ("50 %", MemoryBudget::OfTotal(share(50.0))),
        ("100%", MemoryBudget::OfTotal(share(100.0))),
        ("25% available", MemoryBudget::OfAvailable(share(25.0))),
        ("12.5%Free", MemoryBudget::OfAvailable(share(12.5))),
    ] {
        assert_eq!(text.parse::<MemoryBudget>().unwrap(), budget, "{text}");
    }
}

#[test]
fn c7_bad_budgets_are_refused_with_the_cause() {
    for (text, cause) in [
        ("0", "at least one byte"),
        ("0.4", "at least one byte"),
        ("0%", "above 0%"),
        ("150%", "at most 100%"),
        ("nan%", "number"),
        ("1 parsec", "unit"),
        ("1e9", "unit"),
        ("1 é", "unit"),
        ("1,5G", "unit"),
        ("1.2.3", "number"),
        ("-1G", "negative"),
        ("-5%", "negative"),
        ("50% used", "total"),
        ("18446744073709551616", "too large"),
        ("16777216TiB", "too large"),
        ("", "auto"),
    ] {
        let error = text.parse::<MemoryBudget>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(cause), "{text}: {error}");
    }
    for percent in [0.0, -1.0, 100.1, f64::NAN, f64::INFINITY] {
        assert!(Percent::new(percent).is_err(), "{percent}");
    }
}

#[test]
fn a_budget_resolves_only_where_its_figure_is_known() {
    let unknown = MemoryResource::adaptive_device("gpu", "GPU");
    let known = unknown.clone().with_capacity(1000, Some(500));
    let total_only = MemoryResource {
        available_bytes: None,
        ..known.clone()
    };
    for (text, expected) in [
        ("auto", [Some(400), Some(500), None]),
        ("10%", [Some(100), Some(100), None]),
        ("10% free", [Some(50), None, None]),
        ("7", [Some(7); 3]),
    ] {
        let rule: MemoryBudget = text.parse().unwrap();
        for (resource, bytes) in [&known, &total_only, &unknown].into_iter().zip(expected) {
            assert_eq!(
                resource.budget(rule),
                bytes.map_or(rule, MemoryBudget::Bytes)
            );
            assert_eq!(resource.budget_bytes(rule).ok(), bytes);
        }
    }
    assert_eq!(share(100.0).of(u64::MAX), u64::MAX);
}

#[test]
fn json_holds_a_budget_as_text_or_as_bytes() {
    let read = serde_json::from_value::<MemoryBudget>;
    assert_eq!(json!(MemoryBudget::Bytes(GIB)), json!("1 GiB"));
    assert_eq!(read(json!(4096)).unwrap(), MemoryBudget::Bytes(4096));
    for bad in [json!(0), json!(-1), json!("150%"), json!(null)] {
        assert!(read(bad).is_err());
    }
}

fn any_budget() -> impl Strategy<Value = MemoryBudget> {
    let shares = || (0.000_001..=100.0).prop_map(share);
    prop_oneof![
        Just(MemoryBudget::Auto),
        Just(MemoryBudget::Bytes(0)),
        (any::<u64>(), 0..64u32).prop_map(|(bytes, shift)| MemoryBudget::Bytes(bytes << shift)),
        shares().prop_map(MemoryBudget::OfTotal),
        shares().prop_map(MemoryBudget::OfAvailable),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_budget_parses_back_from_its_text_and_its_json(budget in any_budget()) {
        prop_assert_eq!(budget.to_string().parse::<MemoryBudget>().unwrap(), budget);
        prop_assert_eq!(serde_json::from_value::<MemoryBudget>(json!(budget)).unwrap(), budget);
    }

    #[test]
    fn any_text_is_refused_or_means_a_budget_above_zero(
        text in "[-0-9.]{0,30} ?[%kKmMgGtTiIbBé ]{0,3}(free)?"
    ) {
        match text.parse::<MemoryBudget>() {
            Ok(budget) => prop_assert_ne!(budget, MemoryBudget::Bytes(0)),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidInput),
        }
    }
}
