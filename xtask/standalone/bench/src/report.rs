//! The table of results.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::measure::{Row, Target, Verdict};

pub const HEADER: &str =
    "| Work | Peer | Ours | Peer's | Ratio (quartiles) | Target |\n|---|---|--:|--:|---|---|";

/// What has been measured so far, and where the benchmarks find their input.
pub struct Report {
    pub rows: Vec<Row>,
    /// Figures that are not times, and skips.
    pub notes: Vec<String>,
    pub traces: PathBuf,
    pub scratch: PathBuf,
    #[cfg_attr(not(feature = "foyer"), expect(dead_code))]
    pub replay: Option<PathBuf>,
    /// The libraries made from `peers/`, unless they could not be built.
    pub rmm: Option<PathBuf>,
    pub umf: Option<PathBuf>,
    pub hetmem: Option<PathBuf>,
}

impl Report {
    pub fn add(&mut self, row: Row) {
        println!("{}", line(&row));
        self.rows.push(row);
    }

    pub fn note(&mut self, note: String) {
        self.notes.push(note);
    }

    pub fn skip(&mut self, name: &str, reason: &str) {
        self.note(format!("Skipped `{name}`: {reason}."));
    }

    /// The files with this extension in the trace folder and the folders in it.
    pub fn inputs(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let (mut found, mut pending) = (Vec::new(), vec![self.traces.clone()]);
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                for entry in fs::read_dir(path)? {
                    pending.push(entry?.path());
                }
            } else if path.extension().is_some_and(|found| found == extension) {
                found.push(path);
            }
        }
        found.sort();
        Ok(found)
    }

    pub fn markdown(&self) -> String {
        let mut text = format!("{HEADER}\n");
        self.rows
            .iter()
            .for_each(|row| _ = writeln!(text, "{}", line(row)));
        text + &self.notes_markdown()
    }

    pub fn notes_markdown(&self) -> String {
        self.notes
            .iter()
            .fold("\n".into(), |text, note| text + "- " + note + "\n")
    }
}

fn line(row: &Row) -> String {
    let Row {
        work,
        peer,
        unit,
        target,
        ..
    } = row;
    let (ours, theirs) = row.times();
    let [low, median, high] = row.speed();
    let ratio = match target {
        Target::Cost(_) => format!(
            "{:.2}× the time ({:.2}–{:.2})",
            1.0 / median,
            1.0 / high,
            1.0 / low
        ),
        _ => format!("{median:.2}× as fast ({low:.2}–{high:.2})"),
    };
    let verdict = match row.verdict() {
        Some(Verdict::Met) => "met",
        Some(Verdict::Unclear) => "**unclear**",
        Some(Verdict::Missed) => "**missed**",
        None => "",
    };
    let target = match target {
        Target::Speed(least) => format!("≥ {least}, {verdict}"),
        Target::Cost(most) => format!("≤ {most}, {verdict}"),
        Target::None => String::new(),
    };
    format!("| {work} | {peer} | {ours:.1} {unit} | {theirs:.1} {unit} | {ratio} | {target} |")
}
