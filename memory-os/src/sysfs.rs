//! The small text formats of `/proc` and `/sys`. Whatever is missing or malformed is `None`.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

/// Bounds what a damaged capture can make us hold; `mountinfo` on a busy host has a few MiB.
const LONGEST_FILE: u64 = 64 << 20;
/// Far above the kernel's largest CPU or node number.
const LARGEST_ID: u32 = u16::MAX as u32;

/// The text of a file, without the white space and NUL bytes around it.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    let file = File::open(path).ok()?;
    file.take(LONGEST_FILE).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let padding = |c: char| c.is_whitespace() || c == '\0';
    Some(text.trim_matches(padding).to_owned())
}

/// A file that holds one value.
pub fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

/// The numbers, in rising order, of a folder's entries that are named `prefix`, number, `suffix`.
pub fn numbered<T: FromStr + Ord>(folder: impl AsRef<Path>, prefix: &str, suffix: &str) -> Vec<T> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut numbers: Vec<T> = entries
        .filter_map(|entry| {
            let name = entry.file_name();
            let number = name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
            number.parse().ok()
        })
        .collect();
    numbers.sort();
    numbers
}

/// A list such as `0-1,3-9,33`, in rising order.
pub fn id_list(text: &str) -> Option<Vec<u32>> {
    let mut ids = Vec::new();
    for part in text.trim().split(',').filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last > LARGEST_ID || ids.len() > LARGEST_ID as usize {
            return None;
        }
        ids.extend(first..=last);
    }
    ids.sort_unstable();
    ids.dedup();
    Some(ids)
}

/// The set bits of a mask such as `000000ff,00000001`: 32-bit words, the highest first.
pub fn id_mask(text: &str) -> Option<Vec<u32>> {
    let mut ids = Vec::new();
    for (base, word) in (0..=LARGEST_ID).step_by(32).zip(text.trim().rsplit(',')) {
        let word = u32::from_str_radix(word, 16).ok()?;
        ids.extend(
            (0..32)
                .filter(|bit| word >> bit & 1 == 1)
                .map(|bit| base + bit),
        );
    }
    Some(ids)
}

/// The figure called `name`, in bytes, in `meminfo` (the host's or a node's), `status` or
/// `memory.stat`.
pub fn figure(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .filter(|line| line.contains(name))
        .find_map(|line| {
            let mut words = line
                .split([':', ' ', '\t'])
                .filter(|word| !word.is_empty())
                .skip_while(|word| *word != name);
            let number: u64 = words.nth(1)?.parse().ok()?;
            number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
        })
}
