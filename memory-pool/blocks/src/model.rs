//! The end of a pool under every interleaving: `RUSTFLAGS="--cfg loom" cargo test --lib model`.
//!
//! The table is the real one. A cell stands for the memory of the pool itself, which a block reads
//! without owning a reference to it, so loom reports any read that is not ordered before its end.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Mutex};
use loom::thread;
use memory_core_handles::Label;

use crate::records::{BlockState, FreeSlot};
use crate::table::Table;

struct Pool {
    table: Mutex<Table<()>>,
    is_freed: UnsafeCell<bool>,
}

impl Pool {
    /// Makes a change as the destructors do, and frees the pool after the guard's scope has ended.
    fn leave(&self, change: impl FnOnce(&mut Table<()>)) {
        let remains = {
            let mut table = self.table.lock().unwrap();
            change(&mut table);
            table.take_remains()
        };
        if let Some(remains) = remains {
            assert_eq!(ManuallyDrop::into_inner(remains.chunks).len(), 1);
            // SAFETY: loom checks that nothing else touches the cell.
            assert!(!self.is_freed.with_mut(|it| unsafe { it.replace(true) }));
        }
    }

    fn is_freed(&self) -> bool {
        // SAFETY: loom checks that nothing writes the cell meanwhile.
        self.is_freed.with(|it| unsafe { *it })
    }
}

fn with_two_blocks_taken() -> (Arc<Pool>, [FreeSlot; 2]) {
    let mut table = Table::new(64, false);
    let number = table.prepare_chunk(2).unwrap();
    table.add_chunk((), number, 2);
    let slots = [(); 2].map(|()| {
        let slot = table.records.pop_idle().unwrap();
        table.note_taken(slot, BlockState::Pinned, Label::NONE);
        slot
    });
    let pool = Pool {
        table: Mutex::new(table),
        is_freed: UnsafeCell::new(false),
    };
    (Arc::new(pool), slots)
}

#[test]
fn the_pool_is_freed_once_and_only_after_every_other_thread_has_left_it() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(|| {
        let (pool, [freed, unpinned]) = with_two_blocks_taken();
        let spawn = |work: Box<dyn FnOnce(&Pool)>| {
            let pool = pool.clone();
            thread::spawn(move || work(&pool))
        };
        let threads = [
            spawn(Box::new(move |pool| {
                assert!(!pool.is_freed());
                pool.leave(|table| table.release(freed, &[]));
            })),
            spawn(Box::new(move |pool| {
                assert!(!pool.is_freed());
                pool.leave(|table| table.unpin(unpinned, Vec::new()));
            })),
            // A reclaim, which may come at any time and then works on the chunks with no lock.
            spawn(Box::new(|pool| {
                let was_busy =
                    std::mem::replace(&mut pool.table.lock().unwrap().in_maintenance, true);
                if !was_busy {
                    assert!(!pool.is_freed());
                    pool.table.lock().unwrap().in_maintenance = false;
                }
                pool.leave(|_| {});
            })),
        ];
        pool.leave(|table| table.closed = true);
        threads.into_iter().for_each(|it| it.join().unwrap());
        assert!(pool.is_freed());
    });
}
