//! DataFusion's reservations as leases.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use datafusion_common::{DataFusionError, Result};
use datafusion_execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation, UnboundedMemoryPool,
};
use memory_core::internal::ForkStamp;
use memory_telemetry::{Budget, Lease};

/// A DataFusion [`MemoryPool`] that charges each operator's reservations to a [`Budget`].
///
/// When the budget is short, the pools and caches under it are asked to give way. If that is not
/// enough the operator is refused, and spills if it can. Each operator is a holder of the budget,
/// under its own name.
pub struct BudgetPool {
    budget: Budget,
    policy: Box<dyn MemoryPool>,
    /// By the consumer's id.
    leases: RwLock<HashMap<usize, Arc<Lease>>>,
    made_in: ForkStamp,
}

impl BudgetPool {
    /// A pool in which any operator can have whatever the budget has room for.
    pub fn new(budget: &Budget) -> Self {
        Self::with_policy(budget, UnboundedMemoryPool::default())
    }

    /// A pool in which a reservation must fit `policy` too. DataFusion's `FairSpillPool`, for one,
    /// divides its size between the operators that can spill.
    pub fn with_policy(budget: &Budget, policy: impl MemoryPool) -> Self {
        Self {
            budget: budget.clone(),
            policy: Box::new(policy),
            leases: RwLock::default(),
            made_in: ForkStamp::now(),
        }
    }

    /// The consumer's lease, which is cloned so that no lock is held while others reclaim.
    fn lease_of(&self, consumer: &MemoryConsumer) -> Result<Arc<Lease>> {
        if self.made_in.is_inherited() {
            let detail = "the memory pool belongs to the process from which this one was forked";
            return Err(DataFusionError::Execution(detail.into()));
        }
        let leases = self.leases.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(lease) = leases.get(&consumer.id()) {
            return Ok(lease.clone());
        }
        drop(leases);
        let lease = self.budget.lease(consumer.name(), 0);
        let lease = Arc::new(lease.map_err(|error| refusal(consumer, error))?);
        let mut leases = self.leases.write().unwrap_or_else(PoisonError::into_inner);
        Ok(leases.entry(consumer.id()).or_insert(lease).clone())
    }
}

/// Operators spill after `ResourcesExhausted`, and must not after another error.
fn refusal(consumer: &MemoryConsumer, error: memory_core::Error) -> DataFusionError {
    match error.kind() {
        memory_core::ErrorKind::OutOfMemory => {
            DataFusionError::ResourcesExhausted(format!("{}: {error}", consumer.name()))
        }
        _ => DataFusionError::External(Box::new(error)),
    }
}

// In a forked child a lock may be held by a thread that is gone, so nothing is counted there.
#[deny(clippy::missing_trait_methods)]
impl MemoryPool for BudgetPool {
    fn name(&self) -> &str {
        "budget"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        if !self.made_in.is_inherited() {
            self.policy.register(consumer);
        }
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        if !self.made_in.is_inherited() {
            self.policy.unregister(consumer);
            let mut leases = self.leases.write().unwrap_or_else(PoisonError::into_inner);
            let lease = leases.remove(&consumer.id());
            // Closing a lease can wake a task.
            drop(leases);
            drop(lease);
        }
    }

    /// The memory is in use already, so it is counted even if others cannot make room for it.
    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        if let Ok(lease) = self.lease_of(reservation.consumer()) {
            self.policy.grow(reservation, additional);
            if lease.grow(additional as u64).is_err() {
                lease.overdraw(additional as u64);
                let excess = self
                    .budget
                    .held_bytes()
                    .saturating_sub(self.budget.limit_bytes());
                self.budget.reclaim(excess, memory_core::Deadline::NOW);
            }
        }
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        if let Ok(lease) = self.lease_of(reservation.consumer()) {
            lease.shrink(shrink as u64);
            self.policy.shrink(reservation, shrink);
        }
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let lease = self.lease_of(reservation.consumer())?;
        // The policy goes first, so that no cache gives way for a request that it refuses.
        self.policy.try_grow(reservation, additional)?;
        lease.grow(additional as u64).map_err(|error| {
            self.policy.shrink(reservation, additional);
            refusal(reservation.consumer(), error)
        })
    }

    fn reserved(&self) -> usize {
        match self.made_in.is_inherited() {
            true => 0,
            false => self.policy.reserved(),
        }
    }

    fn memory_limit(&self) -> MemoryLimit {
        if self.made_in.is_inherited() {
            return MemoryLimit::Unknown;
        }
        let limit = usize::try_from(self.budget.limit_bytes()).unwrap_or(usize::MAX);
        MemoryLimit::Finite(match self.policy.memory_limit() {
            MemoryLimit::Finite(own) => own.min(limit),
            MemoryLimit::Infinite | MemoryLimit::Unknown => limit,
        })
    }
}

impl fmt::Display for BudgetPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (budget, reserved) = (self.budget.name(), self.reserved());
        write!(f, "budget(name: {budget}, reserved: {reserved} bytes)")
    }
}

impl fmt::Debug for BudgetPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
