//! One version of one vendor's interface, and holding our declarations against all of them.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::c_header;
use crate::interface::{Declaration, Interface};

/// What HIP 5.2 lays out in its own way. Both sides pass these only to a later runtime, or, for
/// the pool's `maxSize`, in bytes that 5 reserves and wants zero.
const NOT_FOR: [(&str, &str); 4] = [
    ("HIP 5.2", "hipMemAllocationProp"),
    ("HIP 5.2", "hipMemPoolProps"),
    ("HIP 5.4", "hipMemPoolProps"),
    ("HIP 5.4", "hipMemoryTypeManaged"),
];

pub(crate) enum Source {
    Header {
        include: PathBuf,
        name: &'static str,
    },
    Bindings(Interface),
}

pub(crate) struct Reference {
    pub(crate) label: &'static str,
    pub(crate) source: Source,
}

impl Reference {
    /// The name to look up here for one of `ours`. `X_V5` is `X` before HIP 6, and then takes its place.
    fn name_for<'a>(&self, name: &'a str, ours: &Interface) -> Option<&'a str> {
        let is_hip_5 = self.label.starts_with("HIP 5");
        if let Some(plain) = name.strip_suffix("_V5") {
            return is_hip_5.then_some(plain);
        }
        let replaced = is_hip_5
            && ours
                .iter()
                .any(|(other, _)| other.strip_suffix("_V5") == Some(name));
        (!replaced && !NOT_FOR.contains(&(self.label, name))).then_some(name)
    }

    fn describe(&self, ours: &Interface, scratch: &Path) -> Result<Vec<Option<Declaration>>> {
        let renamed = ours.iter().map(|(name, ours_one)| {
            (
                self.name_for(name, ours).unwrap_or("?").to_owned(),
                ours_one.clone(),
            )
        });
        match &self.source {
            Source::Header { include, name } => {
                c_header::describe(include, name, &renamed.collect(), scratch)
            }
            Source::Bindings(theirs) => {
                let find = |name: &str| {
                    theirs
                        .iter()
                        .find(|(other, _)| other == name)
                        .map(|(_, found)| found.clone())
                };
                Ok(renamed.map(|(name, _)| find(&name)).collect())
            }
        }
    }
}

/// What a check came to.
#[derive(Default)]
pub(crate) struct Verdict {
    /// For each reference, how many of our declarations it has.
    pub(crate) compared: Vec<(&'static str, usize)>,
    /// As (name, what is wrong).
    pub(crate) faults: Vec<(String, String)>,
}

/// Each declaration must agree with every reference that has it, and some reference must.
pub(crate) fn check(ours: &Interface, references: &[Reference], scratch: &Path) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    let mut seen = vec![false; ours.len()];
    for reference in references {
        let theirs = reference.describe(ours, scratch)?;
        verdict
            .compared
            .push((reference.label, theirs.iter().flatten().count()));
        for (((name, ours), theirs), seen) in ours.iter().zip(theirs).zip(&mut seen) {
            let Some(theirs) = theirs else { continue };
            *seen = true;
            if !ours.fits(&theirs) {
                verdict.faults.push((
                    name.clone(),
                    format!("we have {ours:?}, {} has {theirs:?}", reference.label),
                ));
            }
        }
    }
    let unseen = ours.iter().zip(seen).filter(|(_, seen)| !seen);
    verdict
        .faults
        .extend(unseen.map(|((name, _), _)| (name.clone(), "no header has it".into())));
    Ok(verdict)
}
