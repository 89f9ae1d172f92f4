//! Telling pools that a thread which has cached their blocks is exiting.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::Weak;

pub(super) trait ExitHook: Send + Sync {
    /// Runs in the destructor of a thread-local value.
    fn thread_exits(&self);
}

struct Hooks(RefCell<Vec<Weak<dyn ExitHook>>>);

impl Drop for Hooks {
    fn drop(&mut self) {
        IS_EXITING.set(true);
        let hooks = self.0.get_mut().iter().filter_map(Weak::upgrade);
        hooks.for_each(|hook| hook.thread_exits());
    }
}

thread_local! {
    static HOOKS: Hooks = const { Hooks(RefCell::new(Vec::new())) };
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

/// Has `hook` run when this thread exits, once however often it is registered.
pub(super) fn register(hook: &Weak<impl ExitHook + 'static>) {
    // A thread that is exiting already has nothing to register with.
    let _ = HOOKS.try_with(|hooks| {
        let mut hooks = hooks.0.borrow_mut();
        if !hooks
            .iter()
            .any(|known| ptr::addr_eq(known.as_ptr(), hook.as_ptr()))
        {
            hooks.retain(|known| known.strong_count() > 0);
            hooks.push(hook.clone());
        }
    });
}

/// A tracing subscriber may panic on a thread whose thread-local values are being destroyed.
pub(super) fn may_trace() -> bool {
    !IS_EXITING.get()
}
