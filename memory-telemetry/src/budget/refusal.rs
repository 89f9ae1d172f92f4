//! The error of a request that a budget refuses.

use memory_core_handles::internal::ByteSize;
use memory_core_handles::{Error, ErrorKind};

use super::account::Account;
use super::account_tree::Shortage;
use super::reclaim::{self, BudgetHolder};
use super::wait;

/// How many holders an error names.
const NAMED_HOLDERS: usize = 5;

/// Names the limit that refused `requester`, and the largest holders under it.
#[cold]
pub(super) fn explain(requester: &Account, shortage: Shortage, operation: &'static str) -> Error {
    let tree = requester.tree();
    let name = tree.entry(shortage.account).name.clone();
    let path = tree.budget_path(shortage.account);
    drop(tree);
    let holders = match wait::will_retry() {
        true => Vec::new(),
        false => reclaim::holders(requester, shortage.account),
    };
    let named = holders.iter().take(NAMED_HOLDERS);
    let mut parts: Vec<String> = named.map(|holder| describe(holder, &path)).collect();
    if holders.len() > NAMED_HOLDERS {
        parts.push(format!("and {} more", holders.len() - NAMED_HOLDERS));
    }
    let idle = holders.iter().map(|holder| holder.idle_bytes).sum();
    let mut error = Error::new(ErrorKind::OutOfMemory, operation, parts.join(", "))
        .with_usage(size(shortage.held), size(idle));
    if shortage.is_queued {
        error = error.with_context("earlier requests are waiting");
    }
    let limit = if shortage.is_resource {
        format!("the room on {name} for all budgets")
    } else {
        if path != name {
            error = error.with_context(format_args!("in {path:?}"));
        }
        format!("the budget {name:?}")
    };
    error.with_ceiling(limit, size(shortage.limit))
}

/// Names the holder's budget too, unless that is the one at `path`.
fn describe(holder: &BudgetHolder, path: &str) -> String {
    let [held, idle] = [holder.held_bytes, holder.idle_bytes].map(|it| ByteSize(size(it)));
    let text = format!("{:?} holds {held} ({idle} idle)", holder.name);
    match holder.budget == path {
        true => text,
        false => format!("{text} in {:?}", holder.budget),
    }
}

fn size(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}
