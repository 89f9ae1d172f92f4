//! Why a command stopped, and the exit status that tells scripts so.

use std::fmt::{self, Display};
use std::process::ExitCode;

/// The one message that a command stops with.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure {
    /// Bad usage, bad input or an unavailable backend: status 2.
    Input(String),
    /// The run met failed allocations, corrupt data or an I/O error: status 1.
    Run(String),
}

impl Failure {
    pub(crate) fn input(cause: impl Display) -> Self {
        Self::Input(cause.to_string())
    }

    pub(crate) fn run(cause: impl Display) -> Self {
        Self::Run(cause.to_string())
    }

    /// The exit status of the command.
    pub fn status(&self) -> ExitCode {
        match self {
            Self::Input(_) => ExitCode::from(2),
            Self::Run(_) => ExitCode::from(1),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Input(message) | Self::Run(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Failure {}

/// Quotes a piece of an input file for a message: short, and free of terminal control codes.
pub(crate) fn excerpt(text: &str) -> String {
    const SHOWN: usize = 40;
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
