//! Allocating and freeing as real training and inference runs did.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use mimalloc::MiMalloc;
use tikv_jemallocator::Jemalloc;

use crate::Report;
use crate::allocators::{self, Contestant, LockedOffsets, Malloc, Offsets};
use crate::measure::{Round, Row, Target, alternate, time};

const ROUNDS: usize = 21;

/// A trace whose ids have been turned into slots of a small table.
struct Trace {
    name: String,
    /// A slot, and the size to put there or `None` to free it.
    steps: Vec<(usize, Option<usize>)>,
    slots: usize,
}

impl Trace {
    fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path)?;
        let (mut live, mut vacant, mut steps) = (HashMap::new(), Vec::new(), Vec::new());
        for line in text.lines().skip(1) {
            let [event, id, bytes] = line.split(',').collect::<Vec<_>>()[..] else {
                anyhow::bail!("{}: {line:?} is not event,id,bytes", path.display());
            };
            if event == "alloc" {
                let slot = vacant.pop().unwrap_or(live.len());
                live.insert(id, slot);
                steps.push((slot, Some(bytes.parse()?)));
            } else {
                let slot = live.remove(id).context("a free of an unknown id")?;
                vacant.push(slot);
                steps.push((slot, None));
            }
        }
        let name = path
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        Ok(Self {
            name,
            steps,
            slots: live.len() + vacant.len(),
        })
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

    fn against(&self, peer: &impl Contestant) -> Result<Vec<Round>> {
        let pool = allocators::pool()?;
        alternate(ROUNDS, || self.replay(&pool), || self.replay(peer))
    }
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

pub fn run(report: &mut Report) -> Result<()> {
    let traces: Vec<Trace> = report
        .inputs("csv")?
        .iter()
        .map(|path| Trace::read(path))
        .collect::<Result<_>>()?;
    if traces.is_empty() {
        report.skip("traces", "there is no CSV trace");
        return Ok(());
    }
    let work = format!("Traces, geometric mean of {}", traces.len());
    let each = |run: &dyn Fn(&Trace) -> Result<Vec<Round>>| {
        traces.iter().map(run).collect::<Result<Vec<_>>>()
    };

    let locked = "offset-allocator, locked";
    let runs = each(&|trace| trace.against(&LockedOffsets::new()))?;
    report.add(Row::new(
        &work,
        locked,
        "ns",
        Target::Speed(1.5),
        mean(&runs),
    ));
    for (trace, rounds) in traces.iter().zip(runs) {
        report.add(Row::new(
            &format!("Trace {}", trace.name),
            locked,
            "ns",
            Target::None,
            rounds,
        ));
    }
    for (peer, runs) in [
        (
            "offset-allocator, unlocked",
            each(&|trace| trace.against(&Offsets::new()))?,
        ),
        ("mimalloc", each(&|trace| trace.against(&Malloc(MiMalloc)))?),
        ("jemalloc", each(&|trace| trace.against(&Malloc(Jemalloc)))?),
    ] {
        report.add(Row::new(&work, peer, "ns", Target::None, mean(&runs)));
    }
    Ok(())
}
