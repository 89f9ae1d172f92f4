//! `hetmem.Budget` and `hetmem.Lease`.

use std::path::PathBuf;
use std::sync::Arc;

use memory_core::internal::ForkStamp;
use memory_pool::BackendName;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Count, Limit, deadline_if_waiting};
use crate::closable::Closable;
use crate::errors::OrRaise;
use crate::record::record;
use crate::wait;

/// One limit for several pools, caches and leases. When it runs short, its pools give back idle
/// memory.
///
/// `backend`, `limit` and `dir` are as for `Pool`. Errors call the budget `name`.
#[pyclass(module = "hetmem", frozen)]
pub(crate) struct Budget {
    inner: memory_telemetry::Budget,
    made_in: ForkStamp,
}

record! {
    /// The pools, caches and leases of one name in one budget.
    BudgetHolder from memory_telemetry::BudgetHolder {
        name: String,
        budget: String,
        held_bytes: u64,
        idle_bytes: u64,
    }
}

impl Budget {
    fn of(inner: memory_telemetry::Budget) -> Self {
        let made_in = ForkStamp::now();
        Self { inner, made_in }
    }

    pub(crate) fn inner(&self) -> PyResult<&memory_telemetry::Budget> {
        self.made_in.check("use a budget").or_raise()?;
        Ok(&self.inner)
    }
}

#[pymethods]
impl Budget {
    #[new]
    #[pyo3(signature = (backend, limit, *, name=None, dir=None))]
    fn new(
        py: Python<'_>,
        backend: &str,
        limit: Limit,
        name: Option<&str>,
        dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let made = py.detach(|| {
            let resource = backend.parse::<BackendName>()?.resource(dir.as_deref())?;
            memory_telemetry::Budget::named(name.unwrap_or(&resource.id), &resource, limit.0)
        });
        made.map(Self::of).or_raise()
    }

    /// A budget inside this one. A share in `limit` is of this budget.
    fn nested(&self, name: &str, limit: Limit) -> PyResult<Self> {
        Ok(Self::of(self.inner()?.nested(name, limit.0)))
    }

    /// What errors call it.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The most that it allows.
    #[getter]
    fn limit_bytes(&self) -> PyResult<u64> {
        Ok(self.inner()?.limit_bytes())
    }

    /// What its pools, caches, leases and inner budgets hold.
    #[getter]
    fn held_bytes(&self) -> PyResult<u64> {
        Ok(self.inner()?.held_bytes())
    }

    /// The most that they have held.
    #[getter]
    fn peak_bytes(&self) -> PyResult<u64> {
        Ok(self.inner()?.peak_bytes())
    }

    /// What could be had now, with no pool giving anything back.
    #[getter]
    fn available_bytes(&self) -> PyResult<u64> {
        Ok(self.inner()?.available_bytes())
    }

    /// Who holds its memory.
    fn holders(&self, py: Python<'_>) -> PyResult<Vec<BudgetHolder>> {
        let budget = self.inner()?;
        let holders = py.detach(|| budget.holders());
        Ok(holders.into_iter().map(Into::into).collect())
    }

    /// Reads the machine's figures again, for a limit that is a share of them.
    fn refresh(&self, py: Python<'_>) -> PyResult<()> {
        let budget = self.inner()?;
        py.detach(|| budget.refresh()).or_raise()
    }

    /// Reserves `nbytes` for memory that `holder` gets elsewhere. `timeout` is as for `Pool.alloc`.
    #[pyo3(signature = (holder, nbytes, *, timeout=0.0))]
    fn lease(
        &self,
        py: Python<'_>,
        holder: &str,
        nbytes: Count,
        timeout: Option<f64>,
    ) -> PyResult<Lease> {
        let empty = self.inner()?.lease(holder, 0).or_raise()?;
        let lease = Lease {
            inner: Closable::new(Arc::new(empty)),
            made_in: self.made_in,
        };
        lease.grow(py, nbytes, timeout).map(|()| lease)
    }

    fn __repr__(&self) -> String {
        format!("<hetmem.Budget {:?}>", self.inner.name())
    }
}

/// Bytes that are reserved against a budget, until the lease is released or collected.
#[pyclass(module = "hetmem", frozen)]
pub(crate) struct Lease {
    inner: Closable<Arc<memory_telemetry::Lease>>,
    made_in: ForkStamp,
}

impl Lease {
    fn inner(&self) -> PyResult<Arc<memory_telemetry::Lease>> {
        self.made_in.check("use a lease").or_raise()?;
        self.inner.get("the lease has been released")
    }
}

#[pymethods]
impl Lease {
    /// The bytes that it reserves.
    #[getter]
    fn nbytes(&self) -> PyResult<u64> {
        Ok(self.inner()?.bytes())
    }

    /// Reserves `nbytes` more, as `Budget.lease` does. On failure the lease is unchanged.
    #[pyo3(signature = (nbytes, *, timeout=0.0))]
    fn grow(&self, py: Python<'_>, nbytes: Count, timeout: Option<f64>) -> PyResult<()> {
        let (lease, bytes) = (self.inner()?, nbytes.0 as u64);
        if let Some(deadline) = deadline_if_waiting(timeout)?
            && let Some(outcome) = wait::until(py, deadline, lease.grow_async(bytes))?
        {
            // Another thread may have released the lease meanwhile.
            return self.inner().and(outcome.or_raise());
        }
        // After a wait, this attempt gives the error that names the holders.
        let outcome = py.detach(|| lease.grow(bytes));
        self.inner().and(outcome.or_raise())
    }

    /// Releases `nbytes`, or everything if it has less.
    fn shrink(&self, nbytes: Count) -> PyResult<()> {
        self.inner()?.shrink(nbytes.0 as u64);
        Ok(())
    }

    /// Releases all of its bytes, and ends it.
    fn release(&self) {
        // A thread that waits in `grow` has a handle, and must not keep the bytes by it.
        if let Ok(lease) = self.inner() {
            lease.shrink(u64::MAX);
        }
        self.inner.close();
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.release();
    }
}
