//! What the telemetry crate reads: sizes and budgets as text, and saved snapshots.

use std::io;

use memory_telemetry::{MemoryBudget, Snapshot, parse_size};

/// A budget reads back from its own text, and agrees with the size that the same text gives.
pub(crate) fn sizes(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (size, budget) = (parse_size(&text).ok(), text.parse::<MemoryBudget>().ok());
    if let Some(bytes) = size {
        assert_eq!(budget, (bytes > 0).then_some(MemoryBudget::Bytes(bytes)));
    }
    if let Ok(bytes) = text.parse::<u64>()
        && !text.starts_with('+')
    {
        assert_eq!(size, Some(bytes));
    }
    budget
        .inspect(|&budget| assert_eq!(budget.to_string().parse().ok(), Some(budget)))
        .is_some()
}

/// A snapshot reads back from its own JSON, and gives a page whatever its figures are.
pub(crate) fn snapshot(input: &[u8]) -> bool {
    let Ok(snapshot) = Snapshot::read_json(input) else {
        return false;
    };
    let mut json = Vec::new();
    snapshot.write_json(&mut json).unwrap();
    assert_eq!(Snapshot::read_json(&json[..]).unwrap(), snapshot);
    snapshot.write_html(io::sink()).unwrap();
    true
}
