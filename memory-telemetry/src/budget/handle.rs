//! A limit on a resource, shared by whatever is charged to it.

use std::fmt;
use std::sync::{Arc, Mutex};

use memory_core_handles::internal::{PerProcess, contain_panic, lock};
use memory_core_handles::{Deadline, Result};

use super::account::Account;
use super::account_tree::{CapacityPolicy, Role};
use super::charge::Charge;
use super::reclaim::{self, BudgetHolder};
use super::resource_account::ResourceAccount;
use super::{refusal, wait};
use crate::discovery::MemoryResource;
use crate::rule::MemoryBudget;

/// A limit on a resource, shared by the [leases](crate::Lease) and backends charged to it. Clones
/// are the same budget.
///
/// A request must fit this budget, every budget around it, and the resource's account, which counts
/// all budgets on the resource in this process. One that does not fit asks the holders under the
/// limit in question to reclaim, then waits in turn until its deadline, then fails and names the
/// largest.
///
/// ```
/// use memory_core::prelude::*;
/// use memory_host::HostBackend;
/// use memory_telemetry::{Budget, MemoryResource};
///
/// let budget = Budget::new(&MemoryResource::host(), "8MiB".parse()?)?;
/// let cache = Memory::new(budget.wrap("cache", HostBackend::new()));
/// let _block = cache.alloc(6 << 20)?;
///
/// let error = budget.lease("sort", 4 << 20).unwrap_err();
/// assert!(error.to_string().contains(r#""cache" holds 6 MiB"#));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    /// Before the two fields that keep the accounts above it open, so that it closes first.
    account: Account,
    outer: Option<Budget>,
    resource_account: Arc<ResourceAccount>,
    name: String,
    rule: MemoryBudget,
    given: MemoryResource,
    refreshed: PerProcess<Mutex<Option<MemoryResource>>>,
}

impl Budget {
    /// A budget of `resource.budget_bytes(rule)`, named after the resource. Fails if the rule
    /// needs a figure that is unknown.
    ///
    /// With [`MemoryBudget::Auto`] it also stops when all budgets on the resource together reach
    /// 80% of it, so several such budgets are as safe as one.
    pub fn new(resource: &MemoryResource, rule: MemoryBudget) -> Result<Self> {
        Self::named(resource.id.clone(), resource, rule)
    }

    /// Like [`new`](Self::new), with the name that errors and metrics will show.
    pub fn named(
        name: impl Into<String>,
        resource: &MemoryResource,
        rule: MemoryBudget,
    ) -> Result<Self> {
        let (name, limit) = (name.into(), resource.budget_bytes(rule)?);
        let resource_account = ResourceAccount::of(resource);
        // A resource that cannot be read, such as a third party's, keeps its stated figures.
        let is_observed = matches!(resource_account.observe(resource), Ok(Some(_)));
        let stated = resource.available_bytes.or(resource.total_bytes);
        let role = Role::Budget(CapacityPolicy {
            stated: (!is_observed).then(|| stated.unwrap_or(u64::MAX)),
            leaves_margin: rule == MemoryBudget::Auto,
        });
        tracing::debug!(budget = name, resource = resource.id, %rule, limit, "made a budget");
        Ok(Self(Arc::new(Shared {
            account: Account::open(Some(&resource_account.account), name.clone(), role, limit),
            outer: None,
            resource_account,
            name,
            rule,
            given: resource.clone(),
            refreshed: PerProcess::new(),
        })))
    }

    /// A budget inside this one. For `rule`, the total is this budget's limit and what is available
    /// is [`available_bytes`](Self::available_bytes).
    ///
    /// It is a cap and sets nothing aside, so nested budgets may add up to more than this one.
    pub fn nested(&self, name: impl Into<String>, rule: MemoryBudget) -> Self {
        let (name, role) = (name.into(), Role::Budget(CapacityPolicy::default()));
        let limit = self.share(rule, 0);
        Self(Arc::new(Shared {
            account: Account::open(Some(self.account()), name.clone(), role, limit),
            outer: Some(self.clone()),
            resource_account: self.0.resource_account.clone(),
            name,
            rule,
            given: self.resource(),
            refreshed: PerProcess::new(),
        }))
    }

    /// The most items, up to `most_items`, for which `fixed_bytes + items × item_bytes` is
    /// available now. It is zero if not even one fits. Nothing is reserved.
    pub fn largest_chunk(&self, fixed_bytes: u64, item_bytes: u64, most_items: u64) -> u64 {
        let Some(room) = self.available_bytes().checked_sub(fixed_bytes) else {
            return 0;
        };
        (room.checked_div(item_bytes).unwrap_or(u64::MAX)).min(most_items)
    }

    /// Asks the holders to give back `bytes` by `deadline`, and returns how far the total fell.
    pub fn reclaim(&self, bytes: u64, deadline: impl Into<Deadline>) -> u64 {
        let before = self.held_bytes();
        let goal = before.saturating_sub(bytes);
        reclaim::until_met(self.account(), Some(deadline.into()), || {
            let excess = self.held_bytes().saturating_sub(goal);
            (excess > 0).then_some((self.account().id, excess))
        });
        before.saturating_sub(self.held_bytes())
    }

    /// Reads the resource again and works out the limit anew, here and in the budgets around this
    /// one. Leased memory that has been touched is missing from the resource's available figure,
    /// so it is added back and not counted twice.
    ///
    /// A limit that falls below what is held takes nothing away; new requests have to make room.
    pub fn refresh(&self) -> Result<()> {
        let Shared { account, rule, .. } = &*self.0;
        account.check("refresh a budget")?;
        let (resource, limit) = if let Some(outer) = &self.0.outer {
            outer.refresh()?;
            (outer.resource(), outer.share(*rule, self.held_bytes()))
        } else if let Some(reading) = self.0.resource_account.observe(&self.resource())? {
            let mut usable = reading.resource.clone();
            let own = reading.touched.min(self.held_bytes());
            usable.available_bytes = usable.available_bytes.map(|b| b.saturating_add(own));
            (reading.resource, usable.budget_bytes(*rule)?)
        } else {
            return Ok(());
        };
        *lock(self.0.refreshed.get_or_default()) = Some(resource);
        account.update(|entry| {
            entry.limit = limit;
            if let Role::Budget(policy) = &mut entry.role {
                policy.stated = None;
            }
        });
        tracing::debug!(budget = self.name(), limit, "refreshed a budget");
        Ok(())
    }

    /// Its name in errors and metrics.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The names of the budgets around it, outermost first, as in `process/query 17`.
    #[cfg(feature = "prometheus")]
    pub(crate) fn outer_path(&self) -> Option<String> {
        let outer = self.0.outer.as_ref()?;
        let above = outer.outer_path().map_or(String::new(), |path| path + "/");
        Some(above + outer.name())
    }

    /// Its resource, as it was given or last refreshed.
    pub fn resource(&self) -> MemoryResource {
        let refreshed = self.0.refreshed.get().and_then(|it| lock(it).clone());
        refreshed.unwrap_or_else(|| self.0.given.clone())
    }

    /// The most that it allows.
    pub fn limit_bytes(&self) -> u64 {
        self.account().read(|entry| entry.limit)
    }

    /// What is charged to it and to the budgets inside it.
    pub fn held_bytes(&self) -> u64 {
        self.account().read(|entry| entry.held)
    }

    /// The most that [`held_bytes`](Self::held_bytes) has been.
    pub fn peak_bytes(&self) -> u64 {
        self.account().read(|entry| entry.peak)
    }

    /// What could be leased now with no reclaim, given the budgets around it and the resource.
    pub fn available_bytes(&self) -> u64 {
        let account = self.account();
        account.own_tree().map_or(0, |tree| tree.room(account.id))
    }

    /// Who holds its memory, the largest first.
    pub fn holders(&self) -> Vec<BudgetHolder> {
        reclaim::holders(self.account(), self.account().id)
    }

    pub(super) fn account(&self) -> &Account {
        &self.0.account
    }

    /// Charges `holder`, an account directly beneath this budget, in its turn.
    #[cold]
    pub(super) fn charge(
        &self,
        holder: &Account,
        charge: Charge,
        operation: &'static str,
    ) -> Result<()> {
        wait::in_turn(charge.deadline, || {
            let observe = || self.0.resource_account.observe_if_stale();
            charge.attempt(holder, observe).map_err(|shortage| {
                wait::note_ceiling(shortage.limit.try_into().unwrap_or(usize::MAX));
                let error = refusal::explain(holder, shortage, operation)
                    .with_backend(&self.0.given.id)
                    .with_requested(charge.bytes.try_into().unwrap_or(usize::MAX));
                if !wait::will_retry() {
                    contain_panic(
                        || tracing::debug!(budget = self.name(), %error, "refused a request"),
                    );
                }
                error
            })
        })
    }

    /// What `rule` gives a nested budget that already holds `held`.
    fn share(&self, rule: MemoryBudget, held: u64) -> u64 {
        let available = self.available_bytes().saturating_add(held);
        let share = rule.resolve(Some(self.limit_bytes()), Some(available));
        share.unwrap_or_default()
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget")
            .field("name", &self.name())
            .field("limit_bytes", &self.limit_bytes())
            .field("held_bytes", &self.held_bytes())
            .finish_non_exhaustive()
    }
}
