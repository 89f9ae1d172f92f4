//! The plain types.

use std::time::Duration;

use memory_core::{Deadline, Granted, Label, NodeRatio, PageType, Ratio};

#[test]
fn ratios_are_exact_and_survive_serialisation() {
    let third = Ratio::new(2, 6).unwrap();
    assert_eq!(
        third.checked_add(" 2 / 3".parse().unwrap()),
        Some(Ratio::ONE)
    );
    assert_eq!(third.of(usize::MAX), usize::MAX / 3);
    assert_eq!(
        Ratio::new(u64::MAX, 1).unwrap().checked_add(Ratio::ONE),
        None
    );

    let share = NodeRatio {
        node: 3,
        ratio: third,
    };
    let json = serde_json::to_string(&share).unwrap();
    assert_eq!(json, r#"{"node":3,"ratio":"1/3"}"#);
    assert_eq!(serde_json::from_str::<NodeRatio>(&json).unwrap(), share);
    for text in ["1/0", "0.5", "-1/2", ""] {
        assert!(text.parse::<Ratio>().is_err(), "{text}");
    }
}

#[test]
fn an_intersection_claims_only_what_both_have() {
    let on = |node: u16| Granted::default().with_node(Some(node)).with_locked(true);
    let huge = on(0)
        .with_page_type(PageType::Huge16GB)
        .with_direct_io(true);
    assert_eq!(
        (huge.node(), huge.page_type(), huge.is_direct_io()),
        (Some(0), PageType::Huge16GB, true)
    );
    assert_eq!(huge.intersect(huge), huge);
    assert_eq!(huge.intersect(on(0).with_page_type(PageType::Small)), on(0));
    assert_eq!(on(3).intersect(on(1)), Granted::default().with_locked(true));
}

#[test]
fn labels_with_one_text_are_one_label() {
    let label = Label::new("weights, \"fp8\"");
    assert_eq!(
        (label, label.as_str()),
        (Label::from("weights, \"fp8\""), "weights, \"fp8\"")
    );
    assert_ne!(label, Label::new("activations"));
    assert_eq!((Label::new(""), Label::NONE.as_str()), (Label::NONE, ""));
}

#[test]
fn deadlines_are_ordered_and_a_wait_too_long_to_count_is_never() {
    let soon = Deadline::from(Duration::from_secs(3600));
    assert!(Deadline::NOW < soon && soon < Deadline::NEVER);
    assert!(Deadline::NOW.has_passed() && !soon.has_passed());
    assert_eq!(Deadline::from(Duration::MAX), Deadline::NEVER);
}
