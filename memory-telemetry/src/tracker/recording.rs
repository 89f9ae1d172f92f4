//! The trace CSV, written in batches with no lock held.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use memory_core_handles::internal::{ForkStamp, contain_panic, lock};
use memory_core_handles::{Error, Label, Result};

const BATCH_ROWS: usize = 4096;
/// With this many rows waiting, callers wait for the disk rather than pile up more.
const MAX_ROWS: usize = 64 * BATCH_ROWS;

pub(super) struct Row {
    pub(super) event: &'static str,
    pub(super) id: u64,
    pub(super) bytes: usize,
    pub(super) label: Label,
    /// From `stream_id`, until `push` replaces it with the number that the file shows.
    pub(super) stream: Option<usize>,
}

pub(super) struct Recording {
    path: PathBuf,
    /// A forked child shares the file, and must not write its copy of the rows into it.
    process: ForkStamp,
    state: Mutex<State>,
    writer_returned: Condvar,
}

struct State {
    rows: Vec<Row>,
    /// Streams are numbered from one as they appear, since a spreadsheet would round an address.
    stream_numbers: HashMap<usize, usize>,
    /// Taken by the thread that is writing, which keeps the batches in order. After a failure it
    /// does not come back.
    writer: Option<csv::Writer<File>>,
    failure: Option<Error>,
}

impl Recording {
    pub(super) fn create(path: PathBuf) -> Result<Self> {
        let start = || -> io::Result<_> {
            let mut writer = csv::Writer::from_writer(File::create(&path)?);
            writer.write_record(["event", "id", "bytes", "label", "stream"])?;
            writer.flush().map(|()| writer)
        };
        let writer = start().map_err(|cause| Error::from_io("record", path.display(), &cause))?;
        Ok(Self {
            path,
            process: ForkStamp::now(),
            state: Mutex::new(State {
                rows: Vec::new(),
                stream_numbers: HashMap::new(),
                writer: Some(writer),
                failure: None,
            }),
            writer_returned: Condvar::new(),
        })
    }

    pub(super) fn push(&self, row: Row) {
        if let Some(mut state) = self.state().filter(|state| state.failure.is_none()) {
            let next = state.stream_numbers.len() + 1;
            let stream = row
                .stream
                .map(|id| *state.stream_numbers.entry(id).or_insert(next));
            state.rows.push(Row { stream, ..row });
        }
    }

    pub(super) fn write_if_due(&self) {
        let Some(state) = self.state() else { return };
        let due = if state.writer.is_some() {
            BATCH_ROWS
        } else {
            MAX_ROWS
        };
        if state.rows.len() >= due {
            // A failure is logged, and kept for `flush`.
            let _ = self.write(state);
        }
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.state().map_or(Ok(()), |state| self.write(state))
    }

    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (!self.process.is_inherited()).then(|| lock(&self.state))
    }

    fn write(&self, mut state: MutexGuard<'_, State>) -> Result<()> {
        let mut writer = loop {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            match state.writer.take() {
                Some(writer) => break writer,
                None => {
                    state = self
                        .writer_returned
                        .wait(state)
                        .unwrap_or_else(PoisonError::into_inner)
                }
            }
        };
        let rows = std::mem::take(&mut state.rows);
        drop(state);

        let written = rows
            .iter()
            .try_for_each(|row| {
                writer.serialize((row.event, row.id, row.bytes, row.label.as_str(), row.stream))
            })
            .map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(cause) => cause,
                other => io::Error::other(format!("{other:?}")),
            })
            .and_then(|()| writer.flush())
            .map_err(|cause| Error::from_io("record", self.path.display(), &cause));
        match &written {
            Ok(()) => lock(&self.state).writer = Some(writer),
            Err(failure) => lock(&self.state).failure = Some(failure.clone()),
        }
        self.writer_returned.notify_all();
        written.inspect_err(|failure| {
            contain_panic(|| tracing::warn!(%failure, "the recording has stopped"))
        })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // A failure is logged.
        let _ = self.flush();
    }
}
