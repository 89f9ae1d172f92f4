//! The two CSV formats: this project's own, and the log of RMM's logging adaptor.

use std::collections::HashSet;

use csv::StringRecord;

use super::builder::Builder;
use super::events::Trace;
use super::number::byte_count;
use super::records::{Records, dialect};
use crate::failure::{Failure, excerpt};
use crate::lines::Lines;

/// How far down the header may be.
const MAX_TITLE_LINES: u64 = 1000;
const DELIMITERS: [u8; 4] = *b",;\t|";

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Own,
    Rmm,
}

impl Format {
    /// The names of the columns that say what happened, to which block, and its size.
    fn required_columns(self) -> [&'static str; 3] {
        match self {
            Self::Own => ["event", "id", "bytes"],
            Self::Rmm => ["action", "pointer", "size"],
        }
    }
}

struct Header {
    format: Format,
    delimiter: u8,
    required: [usize; 3],
    label: Option<usize>,
    stream: Option<usize>,
    columns: usize,
}

pub(super) fn read(mut lines: Lines<'_>) -> Result<Trace, Failure> {
    let header = find_header(&mut lines)?;
    let format = match header.format {
        Format::Own => "CSV trace",
        Format::Rmm => "RMM log",
    };
    let mut builder = Builder::new(format.into(), "line");
    let mut records = Records::new(lines, header.delimiter);
    let mut record = StringRecord::new();
    let mut pointers = HashSet::new();
    while read_filled(&mut records, &mut record)? {
        let line = records.line();
        if let Some(cause) = header.truncation(&record, records.is_unterminated()) {
            let failure = records.failure(cause);
            // RMM buffers its log, so that of a killed program stops in the middle of a line.
            if header.format == Format::Own || read_filled(&mut records, &mut record)? {
                return Err(failure);
            }
            builder.note(format!("left out line {line}, where the log is cut short"));
            break;
        }
        (header.apply(&record, line, &mut builder, &mut pointers))
            .map_err(|cause| records.failure(cause))?;
    }
    Ok(builder.finish())
}

/// Reads the next record that is more than delimiters, or answers `false` at the end.
fn read_filled(records: &mut Records<'_>, record: &mut StringRecord) -> Result<bool, Failure> {
    while records.read(record)? {
        if !record.iter().all(is_blank) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn find_header(lines: &mut Lines<'_>) -> Result<Header, Failure> {
    let mut missing_column = None;
    while lines.number() < MAX_TITLE_LINES {
        let number = lines.number() + 1;
        let Some(line) = lines.next_line()? else {
            break;
        };
        let line = line.trim_start_matches('#').to_lowercase();
        for format in [Format::Own, Format::Rmm] {
            let names = format.required_columns();
            // Building a parser is slow next to reading a line, and most titles fail this.
            if names.iter().filter(|name| line.contains(**name)).count() < 2 {
                continue;
            }
            for delimiter in DELIMITERS {
                let mut record = StringRecord::new();
                if !dialect(delimiter)
                    .from_reader(line.as_bytes())
                    .read_record(&mut record)
                    .unwrap_or(false)
                {
                    continue;
                }
                let named = |name: &'static str| {
                    (0..record.len())
                        .filter(|&i| clean(&record[i]) == name)
                        .collect::<Vec<_>>()
                };
                let found = names.map(named);
                if let Some(i) = found.iter().position(Vec::is_empty) {
                    if found.iter().filter(|columns| columns.is_empty()).count() == 1 {
                        missing_column.get_or_insert((number, names[i]));
                    }
                } else if let Some(i) = found.iter().position(|columns| columns.len() > 1) {
                    return Err(lines.failure(format!("two columns are named `{}`", names[i])));
                } else {
                    return Ok(Header {
                        format,
                        delimiter,
                        required: found.map(|columns| columns[0]),
                        label: named("label").first().copied(),
                        stream: named("stream").first().copied(),
                        columns: record.len(),
                    });
                }
            }
        }
    }
    Err(match missing_column {
        Some((line, name)) => lines.failure_at(line, format!("the header has no `{name}` column")),
        None if lines.number() == 0 => lines.failure("the file is empty"),
        None => lines.failure_at(
            1,
            "no header: expected the columns `event,id,bytes`, an RMM log \
             (`Thread,Time,Action,Pointer,Size,Stream`) or a PyTorch memory snapshot",
        ),
    })
}

/// A field without the padding around it. A quote after padding is not one to the CSV parser.
fn clean(field: &str) -> &str {
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '"' | '\u{200b}' | '\u{1a}');
    field.trim_matches(is_padding)
}

fn is_blank(field: &str) -> bool {
    clean(field).is_empty()
}

/// A label may have quotes of its own, so they count as padding only where they follow some.
fn clean_label(field: &str) -> &str {
    if field.starts_with(char::is_whitespace) {
        clean(field)
    } else {
        field.trim_end()
    }
}

fn is_hexadecimal(text: &str) -> bool {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    u64::from_str_radix(digits.unwrap_or(text), 16).is_ok()
}

impl Header {
    /// Why the record is taken to be cut short, if it is.
    fn truncation(&self, record: &StringRecord, is_unterminated: bool) -> Option<String> {
        let (found, expected) = (record.len(), self.columns);
        // Some writers leave out empty fields at the end of a row, but they finish the line.
        let lacks_fields = self.required.iter().any(|&column| column >= found)
            || is_unterminated && (found < expected || is_blank(&record[self.required[2]]));
        // A spreadsheet pads a cut line with empty fields, and RMM always writes a size and a stream.
        let size_column = self.required[2];
        let is_padded = self.format == Format::Rmm
            && self.stream > Some(size_column)
            && record.iter().skip(size_column).all(is_blank);
        (lacks_fields || is_padded).then(|| {
            let filled = record.iter().filter(|field| !is_blank(field)).count();
            format!("truncated line: it has {filled} of the header's {expected} fields")
        })
    }

    /// `pointers` has every pointer that an RMM log has named so far.
    fn apply(
        &self,
        record: &StringRecord,
        line: u64,
        builder: &mut Builder,
        pointers: &mut HashSet<Box<str>>,
    ) -> Result<(), String> {
        let (found, expected) = (record.len(), self.columns);
        if !record.iter().skip(expected).all(is_blank) {
            return Err(format!("{found} fields, but the header has {expected}"));
        }
        let fields = self
            .required
            .map(|column| record.get(column).map_or("", clean));
        let names = self.format.required_columns();
        // Logs that were joined end to end repeat their header.
        let is_header = fields
            .iter()
            .zip(names)
            .all(|(field, name)| field.eq_ignore_ascii_case(name));
        if is_header {
            return Ok(());
        }
        let [event, id, size] = fields;
        let is = |word: &str| event.eq_ignore_ascii_case(word);
        let is_rmm = self.format == Format::Rmm;
        let bytes = || byte_count(size, self.delimiter == b',');
        let optional = |column: Option<usize>| column.and_then(|i| record.get(i)).unwrap_or("");
        let (stream, label) = (
            clean(optional(self.stream)),
            clean_label(optional(self.label)),
        );
        if is_rmm && is("allocate failure") {
            return builder.failed_request(bytes()?, label, stream, line);
        }
        // RMM logs an empty request with a null pointer.
        if is_rmm
            && ["(nil)", "0x0", "0"]
                .iter()
                .any(|null| id.eq_ignore_ascii_case(null))
        {
            return Ok(());
        }
        let is_free = is("free") || is("deallocate");
        if !is_free && !is("alloc") && !is("allocate") {
            return Err(format!(
                "unknown event {}: expected `alloc` or `free`",
                excerpt(event)
            ));
        }
        if id.is_empty() {
            return Err(format!("the {} is missing", names[1]));
        }
        let is_new_pointer = is_rmm && !pointers.contains(id) && pointers.insert(id.into());
        if is_free {
            // Logging can be turned on at any time, and then older blocks show only as frees.
            if is_new_pointer && is_hexadecimal(id) {
                builder.allocate_earlier(id, bytes()?, None, stream)?;
            }
            let stated = if size.is_empty() { 0 } else { bytes()? };
            builder.free(
                id,
                Some(stated).filter(|&stated| stated != 0 && !is_rmm),
                stream,
            )
        } else {
            builder.allocate(id, bytes()?, label, stream, line)
        }
    }
}
