//! Allocation traces and key-value traces.

use memory_pool_replay::Failure;
use memory_pool_replay::alloc::Trace;
use memory_pool_replay::kv::Workload;

pub(crate) fn csv(input: &[u8]) -> bool {
    !input.starts_with(b"\x80") && allocations(input)
}

pub(crate) fn pickle(input: &[u8]) -> bool {
    matches!(input, [0x80, 2..=5, ..]) && allocations(input)
}

/// What a replay relies on: a slot holds one block at a time, and the peak is the true one.
fn allocations(input: &[u8]) -> bool {
    let Some(trace) = accepted(Trace::from_reader("file", input, None)) else {
        return false;
    };
    let mut slots = vec![None; trace.slots()];
    let (mut live, mut peak) = (0, 0);
    for event in trace.events() {
        let block = (event.bytes, event.label);
        if event.is_free {
            assert_eq!(slots[event.slot].take(), Some(block));
            live -= event.bytes;
        } else {
            assert_eq!(slots[event.slot].replace(block), None);
            live += event.bytes;
        }
        peak = peak.max(live);
    }
    assert_eq!(peak, trace.peak_live_bytes());
    true
}

/// Blocks are numbered in the order of their first access, and the numbers read back as themselves.
pub(crate) fn json_lines(input: &[u8]) -> bool {
    let Some(workload) = accepted(Workload::from_reader("file", input)) else {
        return false;
    };
    let mut next = 0;
    for &block in workload.requests().flatten() {
        assert!(block <= next);
        next = next.max(block + 1);
    }
    let line = |blocks| format!("{{\"hash_ids\": {blocks:?}}}\n");
    let clean: String = workload.requests().map(line).collect();
    assert_eq!(
        accepted(Workload::from_reader("file", clean.as_bytes())),
        Some(workload)
    );
    true
}

/// A refusal is bad input, in one short line that names the file and cannot drive a terminal.
fn accepted<T>(outcome: Result<T, Failure>) -> Option<T> {
    if let Err(failure) = &outcome {
        let message = failure.to_string();
        assert!(matches!(failure, Failure::Input(_)), "{message}");
        assert!(
            message.starts_with("file") && message.len() < 2000,
            "{message}"
        );
        assert!(!message.contains(char::is_control), "{message:?}");
    }
    outcome.ok()
}
