//! Reads a trace of requests: JSON Lines, or the same objects indented or in one array.

use std::collections::HashMap;
use std::io::Read;

use super::record::{BlockId, Record};
use super::workload::Workload;
use crate::failure::{Failure, excerpt};
use crate::lines::{Lines, MAX_LINE_BYTES, Source};

const MAX_NESTING: usize = 64;
const MAX_TITLE_LINES: u64 = 100;
const MAX_ACCESSES: usize = 200_000_000;
const MAX_BLOCKS: usize = 20_000_000;

/// What is wrong, and on which line.
type LineError = (u64, String);

impl Workload {
    /// Reads JSON Lines that have `hash_ids` for each request. `name` is what messages call the
    /// input.
    pub fn from_reader(name: &str, bytes: impl Read) -> Result<Self, Failure> {
        read(Source::new(name, bytes)?)
    }
}

pub(crate) fn read(source: Source<'_>) -> Result<Workload, Failure> {
    let mut lines = Lines::new(source);
    let mut reader = Reader::default();
    loop {
        let number = lines.number() + 1;
        let (result, ended) = match lines.next_line()? {
            Some(line) => (reader.take_line(number, line), false),
            None => (reader.end(number - 1), true),
        };
        result.map_err(|(line, cause)| lines.failure_at(line, cause))?;
        if ended {
            let mut workload = reader.workload;
            workload.keys = vec![0; workload.blocks];
            for (id, number) in reader.numbers {
                workload.keys[number as usize] = id.key();
            }
            return Ok(workload);
        }
    }
}

/// Finds where each object ends, so that one that is wrong is named with its own line.
#[derive(Default)]
struct Reader {
    workload: Workload,
    numbers: HashMap<BlockId, u32>,
    /// The object so far, if `depth` is not zero, and the line on which it began.
    object: String,
    first_line: u64,
    depth: usize,
    /// The line of the `[` around the objects, until its `]`.
    open_array: Option<u64>,
    /// The first line that was taken for a title, and how many were.
    title: Option<LineError>,
    title_lines: u64,
}

impl Reader {
    fn take_line(&mut self, number: u64, line: &str) -> Result<(), LineError> {
        // An object inside an indented one never starts a line unless it follows a `[` or a `,`,
        // and then the JSON parser decides.
        let continues = || self.object.trim_end().ends_with(['[', ',', ':']);
        if self.depth > 0 && line.starts_with('{') && !(continues() && self.is_indented()) {
            return Err(self.truncated());
        }
        let mut rest = line;
        loop {
            if self.depth == 0 {
                match self.skip_to_object(number, rest)? {
                    Some(object) => rest = object,
                    None => return Ok(()),
                }
                self.object.clear();
                self.first_line = number;
            }
            let length = self.scan(number, rest)?;
            self.object += &rest[..length];
            if self.object.len() > MAX_LINE_BYTES {
                let limit = MAX_LINE_BYTES >> 20;
                let cause = format!("the request is longer than the limit of {limit} MiB");
                return Err((self.first_line, cause));
            }
            if self.depth > 0 {
                self.object.push('\n');
                return Ok(());
            }
            self.take_object()?;
            rest = &rest[length..];
        }
    }

    /// Whether the object so far spans several lines, as no line of JSON Lines does.
    fn is_indented(&self) -> bool {
        // From the end, so that a long first line is not searched again for every later one.
        self.object.trim_end().rfind('\n').is_some()
    }

    fn skip_to_object<'a>(
        &mut self,
        number: u64,
        text: &'a str,
    ) -> Result<Option<&'a str>, LineError> {
        // DOS ends a file with the control character.
        let is_filler = |it: char| it.is_whitespace() || matches!(it, ',' | '\u{1a}');
        let mut rest = text.trim_start_matches(is_filler);
        if let Some(inside) = rest.strip_prefix('[').map(str::trim_start)
            && self.open_array.is_none()
            && (inside.is_empty() || inside.starts_with(['{', ']']))
        {
            (self.open_array, rest) = (Some(number), inside);
        }
        if let Some(after) = rest.strip_prefix(']')
            && self.open_array.take().is_some()
        {
            rest = after.trim_start_matches(is_filler);
        }
        if rest.starts_with('{') {
            return Ok(Some(rest));
        }
        if rest.is_empty() || ["#", "//", "```"].iter().any(|it| rest.starts_with(it)) {
            return Ok(None);
        }
        let found = excerpt(rest);
        let cause = format!("expected a JSON object with `hash_ids`, found {found}");
        // The end of a request whose beginning is missing is no title.
        let is_title = self.workload.ends.is_empty() && !rest.trim_end().ends_with('}');
        if !is_title {
            return Err((number, cause));
        }
        self.title_lines += 1;
        let first = self.title.get_or_insert((number, cause));
        if self.title_lines > MAX_TITLE_LINES {
            return Err(first.clone());
        }
        Ok(None)
    }

    /// Follows the brackets of `text`, and returns how much of it belongs to the object.
    fn scan(&mut self, number: u64, text: &str) -> Result<usize, LineError> {
        let (mut in_string, mut escaped) = (false, false);
        for (offset, byte) in text.bytes().enumerate() {
            match byte {
                _ if escaped => escaped = false,
                b'\\' => escaped = in_string,
                b'"' => in_string = !in_string,
                _ if in_string => {}
                b'{' | b'[' if self.depth == MAX_NESTING => {
                    let cause = format!("nested deeper than the limit of {MAX_NESTING}");
                    return Err((number, cause));
                }
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Ok(offset + 1);
                    }
                }
                _ => {}
            }
        }
        if in_string {
            return Err((number, "the line is cut short inside a string".to_owned()));
        }
        Ok(text.len())
    }

    fn take_object(&mut self) -> Result<(), LineError> {
        let Record(ids) = Record::parse(&self.object).map_err(|error| {
            let message = error.to_string();
            let cause = message
                .rsplit_once(" at line ")
                .map_or(&*message, |it| it.0);
            let line = self.first_line + error.line().saturating_sub(1) as u64;
            (line, cause.chars().take(200).collect())
        })?;
        let workload = &mut self.workload;
        for id in ids {
            let next = self.numbers.len() as u32;
            workload
                .accesses
                .push(*self.numbers.entry(id).or_insert(next));
        }
        workload.ends.push(workload.accesses.len());
        workload.blocks = self.numbers.len();
        let cause = if workload.accesses.len().max(workload.ends.len()) > MAX_ACCESSES {
            format!("more requests or accesses than the limit of {MAX_ACCESSES}")
        } else if workload.blocks > MAX_BLOCKS {
            format!("more distinct blocks than the limit of {MAX_BLOCKS}")
        } else {
            return Ok(());
        };
        Err((self.first_line, cause))
    }

    fn truncated(&self) -> LineError {
        let cause = "the request is cut short: its brackets do not close";
        (self.first_line, cause.to_owned())
    }

    fn end(&mut self, last_line: u64) -> Result<(), LineError> {
        if self.depth > 0 {
            Err(self.truncated())
        } else if let Some(line) = self.open_array {
            let cause = format!("the file is cut short: the `[` of line {line} does not close");
            Err((last_line, cause))
        } else if self.workload.ends.is_empty() {
            let empty = (last_line.max(1), "there are no requests".to_owned());
            Err(self.title.take().unwrap_or(empty))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "{\"t\": 0, \"hash_ids\": [7, 8]}\n{\"t\": 1, \"hash_ids\": [7, 9, 8]}\n";

    fn parse(text: impl AsRef<[u8]>) -> Result<Workload, String> {
        Workload::from_reader("trace", text.as_ref()).map_err(|failure| failure.to_string())
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        let clean = parse(CLEAN).unwrap();
        assert_eq!(clean.accesses, [0, 1, 0, 2, 1]);
        assert_eq!((&clean.ends[..], clean.blocks), (&[2, 5][..], 3));
        for variant in [
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\n\n  \n"),
            CLEAN.replace('\n', ""),
            format!("\u{feff}{CLEAN}"),
            format!("[export] Requests of Monday\n\n{CLEAN}# the end\n"),
            format!("[\n{}]", CLEAN.replace('\n', ",\n")),
            CLEAN.replace(", ", ",\n  ").replace('{', "{\n"),
            CLEAN.replace("hash_ids", "Hash IDs"),
            CLEAN.replace(": 0", ": NaN").replace(": 1", ": -Infinity"),
            CLEAN.replace("]}", ", ],}"),
            format!("```json\n{CLEAN}```\n"),
            CLEAN.replace("\"t\"", r#""note": {"a": ["}\"", {}]}, "t""#),
            CLEAN.replacen('7', "\"7\"", 1).replacen('8', "8.0", 1),
            CLEAN.replace('7', "-7").replace('8', "\"c0ffee\""),
        ] {
            assert_eq!(parse(&variant).as_ref(), Ok(&clean), "{variant}");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        let deep = format!("{{\"a\": {}", "[".repeat(100));
        let long = format!("{{\"a\": \"{}\"}}", "x".repeat(MAX_LINE_BYTES));
        for (line, cause) in [
            ("{\"hash_ids\": [1, 2", "cut short"),
            ("{\"hash_ids\": [1,", "cut short"),
            ("{\"hash_i", "cut short"),
            ("2, 3]}", "expected a JSON object"),
            ("{\"t\": 2}", "missing field `hash_ids`"),
            ("{\"hash_ids\": [], \"HASH_IDS\": []}", "duplicate field"),
            ("{\"hash_ids\": [1.5]}", "block id"),
            ("{\"hash_ids\": [NaN]}", "block id"),
            ("{\"hash_ids\": [1,, 2]}", "expected value"),
            ("{\"hash_ids\": [36893488147419103232]}", "block id"),
            ("{\"hash_ids\": 3}", "expected a sequence"),
            (&deep, "limit of 64"),
            (&long, "limit of 4 MiB"),
        ] {
            for after in ["", CLEAN] {
                let message = parse(format!("{CLEAN}{line}\n{after}")).unwrap_err();
                let named = message.starts_with("trace, line 3: ");
                assert!(named && message.contains(cause), "{message}");
            }
        }
    }

    #[test]
    fn a_request_may_span_a_million_blank_lines() {
        let text = format!("{{{}\"hash_ids\": [7]}}", "\n".repeat(1 << 20));
        assert_eq!(parse(text).unwrap().accesses, [0]);
    }

    #[test]
    fn a_file_with_no_requests_or_no_end_is_refused() {
        for (text, cause) in [
            ("", "line 1: there are no requests"),
            ("event,id,bytes\nalloc,1,2\n", "line 1: expected a JSON"),
            (&format!("3]}}\n{CLEAN}"), "line 1: expected a JSON"),
            (&format!("[\n{CLEAN}"), "line 3: the file is cut short"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
