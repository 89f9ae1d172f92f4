use std::io::Read;

use super::{assert_refused, changes, endless, read, streams};

const CLEAN: &str = "event,id,bytes\nalloc,1,4096\nalloc,2,1234567\nfree,1,4096\nalloc,1,7\n";

const RMM: &str = "\
Thread,Time,Action,Pointer,Size,Stream
41,09:30:00.000001,allocate,0x7f0000000000,1024,0x2
41,09:30:00.000002,allocate,(nil),0,0x2
42,09:30:00.000003,allocate,0x0,0,0x2
42,09:30:00.000004,allocate failure,0x0,9999,0x2
42,09:30:00.000005,allocate,0x7f0000000400,2048,0x2
41,09:30:00.000006,free,0x7f0000000000,1024,0x2
41,09:30:00.000007,free,(nil),0,0x2
41,09:30:00.000008,allocate,0x7f0000000000,512,0x2
";

#[test]
fn a_clean_trace_gives_its_events_peak_and_ids() {
    let trace = read(CLEAN.as_bytes()).unwrap();
    assert_eq!(changes(&trace), [4096, 1_234_567, -4096, 7]);
    assert_eq!((trace.peak_live_bytes, trace.slots), (1_238_663, 2));
    assert_eq!([0, 1, 2].map(|block| trace.id(block)), ["1", "2", "1"]);
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_by_name() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let file: Vec<u8> = CLEAN.encode_utf16().flat_map(unit).collect();
        assert_refused(&file[..], "UTF-16 without a byte-order mark");
    }
}

#[test]
fn untidy_files_read_as_the_clean_one() {
    let rows = |rewrite: &dyn Fn(&[&str]) -> String| -> String {
        CLEAN
            .lines()
            .map(|line| rewrite(&line.split(',').collect::<Vec<_>>()) + "\n")
            .collect()
    };
    let texts = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n  \n,,\n# a comment\n"),
        CLEAN.trim_end().to_owned(),
        CLEAN.to_uppercase(),
        CLEAN.replace(',', ";"),
        CLEAN
            .replace("1234567", "1.234567E+06")
            .replace("4096", "4.09600e3"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace("free,1,4096", "free,1,"),
        CLEAN.replace("free", "event,id,bytes\nfree"),
        CLEAN
            .replace("1234567", "\"1,234,567\"")
            .replace("4096", "4096.0"),
        CLEAN
            .replace(',', ";")
            .replace("1234567", "1.234.567,00")
            .replace("4096", "4 096"),
        format!("\u{feff}{CLEAN}"),
        format!("```csv\n{CLEAN}```\n"),
        format!("Run 7: \"bytes by event id\n\nsep=,\n{CLEAN}"),
        rows(&|row| format!("\"{}\"", row.join("\",\""))),
        rows(&|row| format!("\"{}\"", row.join("\", \""))),
        rows(&|row| format!("{},{},{}", row[2], row[0], row[1])),
        rows(&|row| {
            format!("x,{},\"a,\n\nb;\"\"\"", row.join(",")).replacen(
                "bytes,\"a,\n\nb",
                "bytes,\"note",
                1,
            )
        }),
    ];
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}𝄞 é\n{CLEAN}")
            .encode_utf16()
            .flat_map(unit)
            .collect()
    };
    let encoded = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [b"caf\xe9\n", CLEAN.as_bytes()].concat(),
    ];
    let clean = read(CLEAN.as_bytes());
    for file in texts.map(String::into_bytes).into_iter().chain(encoded) {
        assert_eq!(
            read(&file[..]),
            clean,
            "{:?}",
            String::from_utf8_lossy(&file)
        );
    }
}

#[test]
fn an_rmm_log_is_recognised_with_its_empty_and_failed_requests() {
    let trace = read(RMM.as_bytes()).unwrap();
    assert_eq!(trace.format, "RMM log");
    assert_eq!(changes(&trace), [1024, 9999, -9999, 2048, -1024, 512]);
    let absurd = read(RMM.replace("9999", &u64::MAX.to_string()).as_bytes());
    assert_eq!(changes(&absurd.unwrap())[1], 1 << 44);
}

#[test]
fn an_rmm_log_may_be_cut_anywhere_in_its_last_line_but_in_no_other() {
    let (whole, last) = RMM.trim_end().rsplit_once('\n').unwrap();
    let before = changes(&read(whole.as_bytes()).unwrap());
    for len in 1..=last.rfind(',').unwrap() {
        let trace = read(format!("{whole}\n{}", &last[..len]).as_bytes()).unwrap();
        assert_eq!(changes(&trace), before, "{len}");
        assert!(trace.notes()[0].contains("line 9"));
    }
    let resaved = format!("{whole}\n{},,\n,,,,,\n", &last[..35]);
    assert_eq!(changes(&read(resaved.as_bytes()).unwrap()), before);
    let damaged = format!("{whole}\n{}\n{last}\n", &last[..30]);
    assert_refused(damaged.as_bytes(), "line 9: truncated line");
}

#[test]
fn blocks_older_than_an_rmm_log_are_live_from_its_start() {
    let log =
        "Action,Pointer,Size\nallocate,a,100\nfree,a,100\nfree,b,7\nallocate,b,20\nfree,c,3\n";
    let trace = read(log.as_bytes()).unwrap();
    assert_eq!(changes(&trace), [7, 3, 100, -100, -7, 20, -3]);
    assert_eq!((trace.peak_live_bytes(), trace.slots()), (110, 3));
    assert_refused(
        format!("{log}free,#N/A,3\n").as_bytes(),
        "line 7: free of unknown id",
    );
    assert_refused(format!("{log}free,c,3\n").as_bytes(), "line 7: double free");
}

#[test]
fn streams_are_numbered_as_they_appear_and_a_free_keeps_only_another_one() {
    let own = "event,id,bytes,stream\nalloc,1,8,copy\nalloc,2,8, 0\nalloc,3,8,\n\
               free,1,8,copy\nfree,2,8,copy\nfree,3,8\n";
    let rmm = own.replace("event,id,bytes,stream", "Action,Pointer,Size,Stream");
    for file in [own, &rmm] {
        let trace = read(file.as_bytes()).unwrap();
        assert_eq!(trace.streams, 2);
        assert_eq!(
            streams(&trace),
            [Some(0), Some(1), None, None, Some(0), None]
        );
    }
    assert_eq!(read(CLEAN.as_bytes()).unwrap().streams, 0);
}

#[test]
fn labels_keep_quotes_commas_and_newlines() {
    let trace =
        read(&b"event,id,bytes,label\nalloc,1,8,\"a,\"\"b\"\"\n\n#c\"\nalloc,2,8\n"[..]).unwrap();
    let labels: Vec<_> = trace
        .blocks
        .iter()
        .map(|block| &trace.labels[block.label as usize])
        .collect();
    assert_eq!(labels, ["a,\"b\"\n\n#c", ""]);
}

#[test]
fn padding_is_no_part_of_a_label() {
    let file = "event, id, bytes, label\nalloc, 1, 8, a b\nalloc,2,8,a b \nalloc, 3, 8, \"a b\"\n";
    let trace = read(file.as_bytes()).unwrap();
    assert!(trace.events().map(|event| event.label).eq(["a b"; 3]));
}

#[test]
fn each_mistake_is_named_with_its_line_whatever_the_line_ends() {
    let mistakes = [
        (
            "free,2,1234567\nfree,2,1234567\n",
            "line 9: double free of id \"2\"",
        ),
        ("free,9,1\n", "line 8: free of unknown id \"9\""),
        (
            "alloc,2,1\n",
            "line 8: id \"2\" is reused while still live (allocated at line 4)",
        ),
        ("alloc,3\nalloc,4,1\n", "line 8: truncated line"),
        ("free,2,", "line 8: truncated line"),
        ("al", "line 8: truncated line"),
        ("alloc,3,\n", "line 8: the size is missing"),
        ("alloc,,3\n", "line 8: the id is missing"),
        (
            "alloc,3,\"12\nalloc,4,1\n",
            "line 8: a quote is never closed",
        ),
        (
            "free,2,12345",
            "line 8: id \"2\" is freed with 12345 bytes but was allocated with 1234567 at line 4",
        ),
        ("#N/A,3,1\n", "line 8: unknown event \"#N/A\""),
        ("resize,2,1\n", "line 8: unknown event \"resize\""),
        ("alloc,3,4,096\n", "line 8: 4 fields, but the header has 3"),
        ("alloc,3,-1\n", "line 8: the size \"-1\" is negative"),
        ("alloc,3,1.5\n", "not a whole number"),
        ("alloc,3,4.000\n", "ambiguous"),
        ("alloc,3,1.23457E+11\n", "scientific notation"),
        ("alloc,3,99999999999999999999\n", "overflows"),
        (
            "alloc,3,18446744073709551612\n",
            "above the limit of 16 TiB",
        ),
    ];
    for (tail, expected) in mistakes {
        for ending in ["\n", "\r\n", "\r"] {
            assert_refused(
                format!("title\n{CLEAN}\n{tail}")
                    .replace('\n', ending)
                    .as_bytes(),
                expected,
            );
        }
    }
}

#[test]
fn a_file_of_another_kind_is_told_what_was_expected() {
    assert_refused(&b""[..], "line 1: the file is empty");
    assert_refused(&b"alloc,1,8\n"[..], "line 1: no header");
    assert_refused(
        &b"\nevent,id,size\n"[..],
        "line 2: the header has no `bytes` column",
    );
    assert_refused(
        &b"event,id,bytes,ID\n"[..],
        "line 1: two columns are named `id`",
    );
    assert_refused(&b"\x1f\x8b\x08\x00"[..], "gzip");
}

#[test]
fn endless_input_is_refused_at_a_limit() {
    assert_refused(endless(b"x"), "line 1: longer than the limit of 4 MiB");
    assert_refused(endless(b"title\n"), "no header");
    assert_refused(
        CLEAN
            .as_bytes()
            .chain(&b"alloc,3,\""[..])
            .chain(endless(b"1234567890123456789012345678901234567890\n")),
        "line 6: a quote is never closed",
    );
    assert_refused(
        format!("{CLEAN}alloc,{},1\n", "7".repeat(65)).as_bytes(),
        "limit of 64 bytes",
    );
}
