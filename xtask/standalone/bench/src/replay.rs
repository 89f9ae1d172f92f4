//! The allocations and frees of real training and inference runs, and the loop that replays them.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use memory_pool_replay::alloc::{self, TraceEvent};

use crate::Report;
use crate::allocators::Contestant;
use crate::measure::{Round, Row, Target, alternate, time};

const ROUNDS: usize = 21;

/// A trace whose ids have been turned into slots of a small table.
pub struct Trace {
    pub name: String,
    /// A slot, and the size to put there or `None` to free it.
    pub steps: Vec<(usize, Option<usize>)>,
    pub slots: usize,
    pub peak_live_bytes: usize,
}

impl Trace {
    fn read(path: &Path) -> Result<Self> {
        let trace = alloc::Trace::from_reader(&path.to_string_lossy(), File::open(path)?, None)?;
        let step = |it: TraceEvent<'_>| (it.slot, (!it.is_free).then_some(it.bytes as usize));
        let name = path
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        Ok(Self {
            name,
            steps: trace.events().map(step).collect(),
            slots: trace.slots(),
            peak_live_bytes: trace.peak_live_bytes() as usize,
        })
    }

    pub fn compare(&self, ours: &impl Contestant, peer: &impl Contestant) -> Result<Vec<Round>> {
        alternate(ROUNDS, || self.replay(ours), || self.replay(peer))
    }

    /// Nanoseconds for an allocation and its free.
    #[inline(never)]
    fn replay<C: Contestant>(&self, allocator: &C) -> Result<f64> {
        let pairs = self.steps.iter().filter(|(_, size)| size.is_some()).count();
        let mut live: Vec<Option<C::Handle<'_>>> = (0..self.slots).map(|_| None).collect();
        Ok(time(pairs, || {
            for &(slot, size) in &self.steps {
                match size {
                    Some(size) => _ = live[slot].insert(allocator.take(size)),
                    None => live[slot] = None,
                }
            }
            live.clear();
        }))
    }
}

/// Runs `compare` on every trace and adds a row for their geometric mean. If that has a target, a
/// row for each trace follows. `how` is added to the name of the work.
pub fn add_rows(
    report: &mut Report,
    how: &str,
    peer: &str,
    target: Target,
    compare: impl Fn(&Trace) -> Result<Vec<Round>>,
) -> Result<()> {
    let paths = report.inputs("csv")?;
    let traces: Vec<Trace> = (paths.iter().map(|path| Trace::read(path))).collect::<Result<_>>()?;
    if traces.is_empty() {
        report.skip(&format!("Traces{how} / {peer}"), "there is no CSV trace");
        return Ok(());
    }
    let runs: Vec<_> = traces.iter().map(compare).collect::<Result<_>>()?;
    let work = format!("Traces{how}, geometric mean of {}", traces.len());
    report.add(Row::new(&work, peer, "ns", target, mean(&runs)));
    if !matches!(target, Target::None) {
        for (trace, rounds) in traces.iter().zip(runs) {
            let work = format!("Trace {}{how}", trace.name);
            report.add(Row::new(&work, peer, "ns", Target::None, rounds));
        }
    }
    Ok(())
}

/// Round by round, the geometric mean over the traces.
fn mean(runs: &[Vec<Round>]) -> Vec<Round> {
    let over_traces = |pick: &dyn Fn(&[Round]) -> f64| {
        (runs.iter().map(|run| pick(run).ln()).sum::<f64>() / runs.len() as f64).exp()
    };
    (0..ROUNDS)
        .map(|round| {
            (
                over_traces(&|run| run[round].0),
                over_traces(&|run| run[round].1),
            )
        })
        .collect()
}
