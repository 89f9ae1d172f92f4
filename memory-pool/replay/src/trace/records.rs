//! CSV records that know their line and cannot grow without bound.

use std::fmt::Display;
use std::io::{self, Cursor, Read};

use csv::{ReaderBuilder, StringRecord};

use crate::failure::Failure;
use crate::lines::{Lines, MAX_LINE_BYTES};

pub(super) fn dialect(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    builder
}

/// The records of the lines that are still unread.
pub(super) struct Records<'a>(csv::Reader<LineFeeder<'a>>);

impl<'a> Records<'a> {
    pub(super) fn new(lines: Lines<'a>, delimiter: u8) -> Self {
        let feeder = LineFeeder {
            lines,
            delimiter: delimiter.into(),
            pending: Cursor::default(),
            first_line: None,
            record_bytes: 0,
        };
        Self(dialect(delimiter).from_reader(feeder))
    }

    /// Reads the next record, or answers `false` at the end.
    pub(super) fn read(&mut self, record: &mut StringRecord) -> Result<bool, Failure> {
        let feeder = self.0.get_mut();
        (feeder.first_line, feeder.record_bytes) = (None, 0);
        self.0.read_record(record).map_err(Failure::input)
    }

    /// The line on which the record last read began.
    pub(super) fn line(&self) -> u64 {
        self.0.get_ref().first_line.unwrap_or_default()
    }

    pub(super) fn is_unterminated(&self) -> bool {
        self.0.get_ref().lines.is_unterminated()
    }

    pub(super) fn failure(&self, cause: impl Display) -> Failure {
        self.0.get_ref().lines.failure_at(self.line(), cause)
    }
}

/// Hands the CSV parser one line at a time. It therefore never reads past the record it is on,
/// and asks for a second line only from within a quoted field.
struct LineFeeder<'a> {
    lines: Lines<'a>,
    delimiter: char,
    pending: Cursor<Vec<u8>>,
    first_line: Option<u64>,
    record_bytes: usize,
}

impl LineFeeder<'_> {
    fn refill(&mut self) -> Result<(), Failure> {
        self.pending.set_position(0);
        let pending = self.pending.get_mut();
        pending.clear();
        while let Some(line) = self.lines.next_line()? {
            // A row may begin with a spreadsheet's `#N/A`, and must not vanish as a comment.
            let is_comment =
                line.starts_with("# ") || line.starts_with('#') && !line.contains(self.delimiter);
            let is_filler = is_comment || line.starts_with("```") || line.trim().is_empty();
            if self.first_line.is_some() || !is_filler {
                pending.extend_from_slice(line.as_bytes());
                pending.push(b'\n');
                break;
            }
        }
        self.record_bytes += pending.len();
        match self.first_line {
            Some(line) if pending.is_empty() || self.record_bytes > MAX_LINE_BYTES => Err(self
                .lines
                .failure_at(line, "a quote is never closed: is the line truncated?")),
            Some(_) => Ok(()),
            None => {
                self.first_line = Some(self.lines.number());
                Ok(())
            }
        }
    }
}

impl Read for LineFeeder<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.pending.position() == self.pending.get_ref().len() as u64 {
            self.refill()
                .map_err(|failure| io::Error::other(failure.to_string()))?;
        }
        self.pending.read(out)
    }
}
