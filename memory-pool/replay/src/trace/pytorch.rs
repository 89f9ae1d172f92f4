//! PyTorch's memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them.
//!
//! A snapshot holds the blocks that were live at the end and the latest events, which seldom go
//! back to the program's start. A block was live before the first event if it is freed without
//! having been allocated, or if it is live at the end and no event touches its address.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::builder::Builder;
use super::call_site::call_site;
use super::events::Trace;
use super::pickle::{Pickle, Value};

/// An event that bears on a replay.
struct Entry {
    position: u64,
    action: Action,
    /// Zero for [`Action::Refused`], which has none.
    address: u64,
    bytes: u64,
    record: Value,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Allocate,
    /// The program has let go of the block, but a stream may still use it.
    RequestFree,
    Free,
    Refused,
}

/// A block that was live before the first event.
struct EarlierBlock {
    bytes: u64,
    record: Value,
    stream: String,
}

pub(super) fn read(pickle: &Pickle, device: Option<u32>) -> Result<Trace, String> {
    let histories = pickle.list(pickle.root, "device_traces");
    let segments = match pickle.get(pickle.root, "segments") {
        Some(segments) => pickle.items(segments),
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        None => Some(pickle.items(pickle.root))
            .filter(|list| {
                list.first()
                    .is_some_and(|&first| pickle.get(first, "blocks").is_some())
            })
            .ok_or("this pickle is not a PyTorch memory snapshot: it has no `segments`")?,
    };
    let device = choose_device(pickle, segments, histories, device)?;
    let history = histories
        .get(device as usize)
        .map_or(&[][..], |&list| pickle.items(list));
    let mut entries =
        entries(pickle, history).map_err(|cause| format!("device {device}, {cause}"))?;
    let mut builder = Builder::new(format!("PyTorch snapshot, device {device}"), "entry");
    let mut earlier = final_blocks(pickle, segments, device)?;
    if free_at_requests(&mut entries, &earlier) {
        builder.note(
            "no `free_completed` was recorded, so blocks are freed at `free_requested`".into(),
        );
    }

    let mut touched = HashSet::new();
    let changes = entries
        .iter()
        .filter(|entry| matches!(entry.action, Action::Allocate | Action::Free));
    for entry in changes.filter(|entry| touched.insert(entry.address)) {
        earlier.remove(&entry.address);
        if entry.action == Action::Free {
            let block = EarlierBlock {
                bytes: entry.bytes,
                record: Value::Other,
                stream: stream_of(pickle, entry.record),
            };
            earlier.insert(entry.address, block);
        }
    }
    for (address, block) in earlier {
        let (id, label) = (address.to_string(), call_site(pickle, block.record));
        builder.allocate_earlier(&id, block.bytes, label.as_deref(), &block.stream)?;
    }

    for entry in entries {
        let Entry {
            position,
            bytes,
            record,
            ..
        } = entry;
        let (id, stream) = (entry.address.to_string(), stream_of(pickle, record));
        let label = || call_site(pickle, record).unwrap_or_default();
        let applied = match entry.action {
            Action::Allocate => builder.allocate(&id, bytes, &label(), &stream, position),
            Action::RequestFree => Ok(()),
            Action::Free => builder.free(&id, None, &stream),
            Action::Refused => builder.failed_request(bytes, &label(), &stream, position),
        };
        applied.map_err(|cause| format!("device {device}, entry {position}: {cause}"))?;
    }
    Ok(builder.finish())
}

/// A recording can be told to skip `free_completed`. If there is none, this turns the requests into
/// frees, except those of blocks that still awaited a stream at the end. Returns whether it did.
fn free_at_requests(entries: &mut [Entry], live_at_end: &BTreeMap<u64, EarlierBlock>) -> bool {
    if entries.iter().any(|entry| entry.action == Action::Free) {
        return false;
    }
    let (mut allocated_later, mut changed) = (HashSet::new(), false);
    for entry in entries.iter_mut().rev() {
        let address = entry.address;
        if entry.action == Action::Allocate {
            allocated_later.insert(address);
        } else if entry.action == Action::RequestFree
            && (allocated_later.contains(&address) || !live_at_end.contains_key(&address))
        {
            (entry.action, changed) = (Action::Free, true);
        }
    }
    changed
}

/// The device that was asked for, or else the one with the most events, then the most segments.
fn choose_device(
    pickle: &Pickle,
    segments: &[Value],
    histories: &[Value],
    asked: Option<u32>,
) -> Result<u64, String> {
    let mut activity = HashMap::<u64, (usize, usize)>::new();
    for (device, &history) in (0..)
        .zip(histories)
        .filter(|&(_, &list)| !pickle.items(list).is_empty())
    {
        activity.entry(device).or_default().0 = pickle.items(history).len();
    }
    for &segment in segments {
        activity.entry(device_of(pickle, segment)).or_default().1 += 1;
    }
    let busiest = activity
        .iter()
        .max_by_key(|&(device, activity)| (activity, std::cmp::Reverse(device)));
    let busiest = busiest.map_or(0, |(&device, _)| device);
    match asked.map(u64::from) {
        Some(device) if !activity.contains_key(&device) => Err(format!(
            "the snapshot has nothing on device {device}; its busiest is device {busiest}"
        )),
        device => Ok(device.unwrap_or(busiest)),
    }
}

fn device_of(pickle: &Pickle, segment: Value) -> u64 {
    pickle.number(segment, "device").unwrap_or(0)
}

/// The stream of an event or a segment, or empty text if it names none.
fn stream_of(pickle: &Pickle, record: Value) -> String {
    let handle = pickle.number(record, "stream");
    handle.map(|handle| handle.to_string()).unwrap_or_default()
}

fn entries(pickle: &Pickle, history: &[Value]) -> Result<Vec<Entry>, String> {
    let mut entries = Vec::new();
    for (position, &record) in (1..).zip(history) {
        let lacks = |key: &str| format!("entry {position}: `{key}` is missing or malformed");
        let action = match pickle
            .text(record, "action")
            .ok_or_else(|| lacks("action"))?
        {
            "alloc" => Action::Allocate,
            "free_requested" => Action::RequestFree,
            "free_completed" | "free" => Action::Free,
            "oom" => Action::Refused,
            _ => continue,
        };
        let number = |key| pickle.number(record, key).ok_or_else(|| lacks(key));
        entries.push(Entry {
            position,
            action,
            address: if action == Action::Refused {
                0
            } else {
                number("addr")?
            },
            bytes: number("size")?,
            record,
        });
    }
    Ok(entries)
}

/// Each block that was live at the end, by address.
fn final_blocks(
    pickle: &Pickle,
    segments: &[Value],
    device: u64,
) -> Result<BTreeMap<u64, EarlierBlock>, String> {
    let mut live = BTreeMap::new();
    // Shared references could make a small file stand for an endless list of blocks.
    let mut unvisited = pickle.containers();
    for (position, &segment) in (1..)
        .zip(segments)
        .filter(|&(_, &segment)| device_of(pickle, segment) == device)
    {
        let lacks = |key: &str| format!("segment {position}: `{key}` is missing or malformed");
        let mut next = pickle
            .number(segment, "address")
            .ok_or_else(|| lacks("address"))?;
        for &block in pickle.list(segment, "blocks") {
            unvisited = unvisited
                .checked_sub(1)
                .ok_or("the segments list the same blocks repeatedly")?;
            let size = pickle.number(block, "size").ok_or_else(|| lacks("size"))?;
            // Older versions give neither a block's address nor the size that was asked for.
            let address = pickle.number(block, "address").unwrap_or(next);
            next = address.checked_add(size).ok_or_else(|| lacks("size"))?;
            if pickle.text(block, "state").ok_or_else(|| lacks("state"))? != "inactive" {
                live.insert(
                    address,
                    EarlierBlock {
                        bytes: pickle.number(block, "requested_size").unwrap_or(size),
                        record: block,
                        stream: stream_of(pickle, segment),
                    },
                );
            }
        }
    }
    Ok(live)
}
