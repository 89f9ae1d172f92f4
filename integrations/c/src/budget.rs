//! Budgets and leases.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use memory_core::internal::ForkStamp;
use memory_pool::BackendName;

use crate::arguments::{Handle, deadline, handle, required, text};
use crate::status::{Status, guarded};

/// One limit for several pools and leases. When it runs short, its pools give back idle memory.
pub struct Budget {
    pub(crate) inner: memory_telemetry::Budget,
    made_in: ForkStamp,
}

/// Bytes that are reserved against a budget, for memory that the program gets elsewhere.
pub struct Lease {
    inner: memory_telemetry::Lease,
    made_in: ForkStamp,
}

/// A budget's figures at one moment.
#[repr(C)]
pub struct BudgetStats {
    /// The most that it allows.
    pub limit_bytes: u64,
    /// What its pools, its leases and the budgets inside it hold.
    pub held_bytes: u64,
    /// The most that they have held.
    pub peak_bytes: u64,
    /// What could be had now, with no pool giving anything back.
    pub available_bytes: u64,
}

impl Handle for Budget {
    const NAME: &str = "budget";

    fn made_in(&self) -> ForkStamp {
        self.made_in
    }
}

impl Handle for Lease {
    const NAME: &str = "lease";

    fn made_in(&self) -> ForkStamp {
        self.made_in
    }
}

fn boxed(inner: memory_telemetry::Budget) -> Box<Budget> {
    let made_in = ForkStamp::now();
    Box::new(Budget { inner, made_in })
}

/// Makes a budget on the memory of `backend`, which is named as for `hetmem_pool_create`. `limit`
/// is a size such as "4GiB", a share such as "50%" or "25% available", or "auto".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_budget_create(
    backend: *const c_char,
    limit: *const c_char,
    out: Option<&mut MaybeUninit<Box<Budget>>>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller passes C strings or null.
        let (backend, limit) = unsafe { (text(backend, "backend")?, text(limit, "limit")?) };
        let out = required(out, "out")?;
        let resource = backend.parse::<BackendName>()?.resource(None)?;
        out.write(boxed(memory_telemetry::Budget::new(
            &resource,
            limit.parse()?,
        )?));
        Ok(())
    })
}

/// Makes a budget inside `budget`, which errors call `name`. A share in `limit` is of the outer one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_budget_create_nested(
    budget: Option<&Budget>,
    name: *const c_char,
    limit: *const c_char,
    out: Option<&mut MaybeUninit<Box<Budget>>>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller passes C strings or null.
        let (name, limit) = unsafe { (text(name, "name")?, text(limit, "limit")?) };
        let out = required(out, "out")?;
        out.write(boxed(handle(budget)?.inner.nested(name, limit.parse()?)));
        Ok(())
    })
}

/// Reads the budget's figures.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_budget_get_stats(
    budget: Option<&Budget>,
    out: Option<&mut MaybeUninit<BudgetStats>>,
) -> Status {
    guarded(|| {
        let budget = &handle(budget)?.inner;
        required(out, "out")?.write(BudgetStats {
            limit_bytes: budget.limit_bytes(),
            held_bytes: budget.held_bytes(),
            peak_bytes: budget.peak_bytes(),
            available_bytes: budget.available_bytes(),
        });
        Ok(())
    })
}

/// Gives up the handle. The limit stays for the pools, leases and budgets that are under it.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_budget_destroy(budget: Option<Box<Budget>>) -> Status {
    guarded(|| required(budget, "budget").map(drop))
}

/// Reserves `bytes` for `holder`, the name that errors show. If there is no room even after pools
/// have given back their idle memory, it waits up to `timeout_ms`, or for ever if that is negative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetmem_lease_create(
    budget: Option<&Budget>,
    holder: *const c_char,
    bytes: u64,
    timeout_ms: i64,
    out: Option<&mut MaybeUninit<Box<Lease>>>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller passes a C string or null.
        let holder = unsafe { text(holder, "holder") }?;
        let (budget, out) = (&handle(budget)?.inner, required(out, "out")?);
        let inner = match timeout_ms {
            0 => budget.lease(holder, bytes)?,
            _ => budget.lease_until(holder, bytes, deadline(timeout_ms))?,
        };
        let made_in = ForkStamp::now();
        out.write(Box::new(Lease { inner, made_in }));
        Ok(())
    })
}

/// Reserves `bytes` more, as `hetmem_lease_create` does. On failure the lease is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_lease_grow(lease: Option<&Lease>, bytes: u64, timeout_ms: i64) -> Status {
    guarded(|| match timeout_ms {
        0 => handle(lease)?.inner.grow(bytes),
        _ => handle(lease)?.inner.grow_until(bytes, deadline(timeout_ms)),
    })
}

/// Releases `bytes`, or everything if the lease has less.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_lease_shrink(lease: Option<&Lease>, bytes: u64) -> Status {
    guarded(|| handle(lease).map(|lease| lease.inner.shrink(bytes)))
}

/// Releases all of the lease's bytes.
#[unsafe(no_mangle)]
pub extern "C" fn hetmem_lease_destroy(lease: Option<Box<Lease>>) -> Status {
    guarded(|| required(lease, "lease").map(drop))
}
