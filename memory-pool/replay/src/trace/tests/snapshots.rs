use std::io::Read;

use super::{Trace, assert_refused, changes, endless, read, streams};

const SNAPSHOTS: [&[u8]; 2] = [
    include_bytes!("../../../../tests/replay/fixtures/snapshot-protocol-2.pickle"),
    include_bytes!("../../../../tests/replay/fixtures/snapshot-protocol-4.pickle"),
];

#[test]
fn blocks_older_than_the_history_are_rebuilt_and_freed_at_free_completed() {
    for snapshot in SNAPSHOTS {
        let trace = read(snapshot).unwrap();
        assert_eq!(changes(&trace), [1000, 30, 200, 4, -30, 8, -8, 5, -200]);
        assert_eq!(trace.peak_live_bytes, 1234);
        assert_eq!(trace.format, "PyTorch snapshot, device 1");
        assert_eq!(
            trace.labels[trace.blocks[2].label as usize],
            "model.py:54 attend"
        );
    }
}

#[test]
fn a_block_has_the_stream_of_its_event_or_else_of_its_segment() {
    for snapshot in SNAPSHOTS {
        let trace = read(snapshot).unwrap();
        let (main, side) = (Some(0), Some(1));
        assert_eq!(
            streams(&trace),
            [main, main, main, side, None, None, None, main, None]
        );
    }
}

#[test]
fn another_device_can_be_chosen() {
    let device = |device| Trace::from_reader("file", SNAPSHOTS[1], Some(device));
    assert_eq!(changes(&device(0).unwrap()), [77]);
    assert!(
        device(2)
            .unwrap_err()
            .to_string()
            .contains("nothing on device 2")
    );
}

#[test]
fn a_pickle_that_asks_to_run_code_is_refused() {
    assert_refused(
        &b"\x80\x02cbuiltins\nlen\n]\x85R."[..],
        "byte 2: it asks for Python code",
    );
    assert_refused(
        &b"\x80\x04\x8c\x08builtins\x8c\x03len\x93."[..],
        "it asks for Python code",
    );
}

#[test]
fn other_data_is_not_taken_for_an_empty_snapshot() {
    assert_refused(&b"\x80\x04}."[..], "not a PyTorch memory snapshot");
    assert_refused(&b"\x80\x04]K\x01a."[..], "not a PyTorch memory snapshot");
}

#[test]
fn a_snapshot_cut_anywhere_is_refused() {
    for len in 2..SNAPSHOTS[1].len() {
        assert_refused(&SNAPSHOTS[1][..len], "truncated");
    }
}

#[test]
fn endless_and_oversized_pickles_are_refused_at_a_limit() {
    let start = &b"\x80\x04]"[..];
    assert_refused(start.chain(endless(b"(")), "deeper than the limit of 64");
    assert_refused(start.chain(endless(b"\x85")), "deeper than the limit of 64");
    assert_refused(start.chain(endless(b"N")), "values are open at once");
    assert_refused(
        start.chain(&b"\x8d"[..]).chain(endless(b"\x7f")),
        "above the limit of 16 MiB",
    );
    assert_refused(start.chain(&b"r\xff\xff\xff\xff"[..]), "out of order");
}

#[test]
fn shared_references_cannot_multiply_the_work() {
    let mut file = b"\x80\x04](}\x94(\x8c\x07addressK\x00\x8c\x06blocks](".to_vec();
    file.extend(b"}\x94(\x8c\x04sizeK\x01\x8c\x05state\x8c\x08inactiveu");
    file.extend(
        [
            b"h\x01".repeat(50_000),
            b"eu".to_vec(),
            b"h\x00".repeat(50_000),
            b"e.".to_vec(),
        ]
        .concat(),
    );
    assert_refused(&file[..], "the same blocks repeatedly");
}

/// A snapshot as PyTorch's own pickler writes it, with the whole history under one mark. Each
/// event is an action and an address, which is also its size. `live` is live at the end.
fn snapshot(history: &[(&str, u8)], live: u8, padding: usize) -> Vec<u8> {
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let number = |key, value| [text(key), vec![b'K', value]].concat();
    let list = |key, items: Vec<u8>| [text(key), b"](".into(), items, b"e".into()].concat();
    let dict = |pairs: &[Vec<u8>]| [b"}(".into(), pairs.concat(), b"u".into()].concat();
    let event = |&(action, address): &(&str, u8)| {
        dict(&[
            text("action"),
            text(action),
            number("addr", address),
            number("size", address),
        ])
    };
    let block = dict(&[
        number("size", live),
        text("state"),
        text("active_awaiting_free"),
    ]);
    let segment = dict(&[number("address", live), list("blocks", block)]);
    let mut events = [
        b"](".into(),
        event(&("snapshot", 0)),
        vec![0x94],
        b"h\0".repeat(padding),
    ]
    .concat();
    events.extend(history.iter().flat_map(event).chain(*b"e"));
    let root = dict(&[list("segments", segment), list("device_traces", events)]);
    [b"\x80\x04".into(), root, b".".into()].concat()
}

#[test]
fn a_history_of_over_a_million_events_under_one_mark_is_read() {
    let file = snapshot(&[("alloc", 9)], 9, 1 << 20);
    assert_eq!(changes(&read(&file[..]).unwrap()), [9]);
}

#[test]
fn without_free_completed_a_request_frees_a_block_unless_it_is_still_live_at_the_end() {
    let (alloc, request) = ("alloc", "free_requested");
    let history = [
        (request, 5),
        (alloc, 9),
        (request, 9),
        (alloc, 9),
        (request, 9),
    ];
    let trace = read(&snapshot(&history, 9, 0)[..]).unwrap();
    assert_eq!(changes(&trace), [5, -5, 9, -9, 9]);
    assert!(trace.notes()[0].contains("`free_requested`"));
    let awaiting = read(&snapshot(&history[3..], 9, 0)[..]).unwrap();
    assert_eq!((changes(&awaiting), awaiting.notes()), (vec![9], &[][..]));
}
