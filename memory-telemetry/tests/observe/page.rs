use std::time::Duration;

use memory_telemetry::{LiveBlock, Snapshot};

use crate::HOSTILE_LABEL;
use crate::snapshot::VERSION_1;

fn page(snapshot: &Snapshot) -> String {
    let mut html = Vec::new();
    snapshot.write_html(&mut html).unwrap();
    String::from_utf8(html).unwrap()
}

fn add_block(snapshot: &mut Snapshot, address: u64, bytes: u64, label: &str) {
    let mut block = LiveBlock::default();
    (block.address, block.bytes, block.label) = (address, bytes, label.into());
    snapshot.blocks.push(block);
    let usage = snapshot.labels.entry(label.into()).or_default();
    usage.live_bytes = usage.live_bytes.saturating_add(bytes);
}

#[test]
fn the_page_has_every_part_and_refers_to_nothing_outside() {
    let html = page(&Snapshot::read_json(VERSION_1.as_bytes()).unwrap());
    for part in [
        "Over time",
        "Address range",
        "Largest holders",
        "weights",
        "66.7%",
        "65,536 bytes",
        "decoder::load",
    ] {
        assert!(html.contains(part), "{part} is missing");
    }
    for reference in ["://", "src=", "href=", "url(", "@import", "<script"] {
        assert!(!html.contains(reference), "{reference} is there");
    }
}

#[test]
fn labels_titles_and_backtraces_stay_text() {
    let with = |text: &str| {
        let mut snapshot = Snapshot::default();
        snapshot.title = text.into();
        add_block(&mut snapshot, 4096, 4096, text);
        snapshot.blocks[0].age = Some(Duration::ZERO);
        snapshot.blocks[0].backtrace = Some(text.into());
        page(&snapshot)
    };
    let markup = |html: &str| html.matches(['<', '>', '"', '\'']).collect::<String>();
    let html = with(HOSTILE_LABEL);
    assert_eq!(markup(&html), markup(&with("plain")));
    assert!(html.contains(
        "&lt;script&gt;alert(&#39;x&#39;)&lt;/script&gt; &#34;a&#34;,b\\\nevil{} 1\n&amp;amp;"
    ));
}

#[test]
fn the_page_stays_under_2_mib_however_many_blocks_there_are() {
    for blocks in [4000, 6000, 100_000] {
        let mut snapshot = Snapshot::default();
        for i in 0..blocks {
            add_block(
                &mut snapshot,
                i * 4096,
                [4090, 6][i as usize % 2],
                &"\"".repeat(40 + i as usize % 20),
            );
        }
        assert!(page(&snapshot).len() < 2 << 20, "{blocks} blocks");
    }
}

#[test]
fn far_apart_chunks_are_drawn_side_by_side() {
    let mut snapshot = Snapshot::default();
    add_block(&mut snapshot, 1 << 20, 1 << 20, "");
    add_block(&mut snapshot, 1 << 46, 1 << 20, "");
    assert!(page(&snapshot).contains("2 MiB from 0x100000"));
}

#[test]
fn empty_and_extreme_snapshots_still_give_a_page() {
    let extremes = [0, 1, u64::MAX - 1, u64::MAX];
    assert!(page(&Snapshot::default()).contains("Memory report"));
    for (a, b) in extremes.into_iter().flat_map(|a| extremes.map(|b| (a, b))) {
        let mut snapshot = Snapshot::default();
        (
            snapshot.usage.peak_bytes,
            snapshot.peak_reserved_bytes,
            snapshot.limit_bytes,
        ) = (a, Some(b), Some(a));
        for (first, second) in [(a, b), (b, a), (b, b)] {
            add_block(&mut snapshot, first, second, "");
            snapshot.timeline.record(first, second, Some(first));
        }
        let html = page(&snapshot);
        assert!(
            html.ends_with("</html>\n") && !html.contains("NaN") && !html.contains("inf"),
            "{a}, {b}"
        );
    }
}
