use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use memory_core::StorageKind;
use memory_core::conformance::{Faults, Faulty};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::Retention::{Discardable, Kept};
use memory_pool::{PinOptions, TieredBuffer, Tiers};

use crate::contents::{assert_holds, assert_intact, bytes, read, store, units};
use crate::device::Device;
use crate::{AMPLE, UNIT, assert_empty, disk, on_demand};

#[test]
fn d7_a_spill_that_fails_half_way_leaves_the_data_above_and_the_counts_right() {
    for retention in [Kept, Discardable] {
        let faults = Faults::new();
        let builder = on_demand().tier(HostBackend::new(), 128 * UNIT);
        let builder = builder.tier(Faulty::new(disk(), &faults), 256 * UNIT);
        let tiers = builder.build().unwrap();
        // The disk's pool keeps these pages, so from now on only copies can fail.
        drop(units(&tiers, 160, Discardable));
        let buffers = units(&tiers, 128, retention);
        let before = tiers.stats();

        faults.fail_every(1);
        let error = tiers.alloc(8 * UNIT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io, "{error}");
        tiers.settle(AMPLE).unwrap();
        let after = tiers.stats();
        assert!(buffers.iter().all(|buffer| buffer.tier() == Some(0)));
        assert_eq!((after[0].used_bytes, after[1].used_bytes), (128 * UNIT, 0));
        assert_eq!(after[1].bytes_in, before[1].bytes_in);
        assert!(after[1].failed_copies > 1);

        faults.fail_every(0);
        drop(tiers.alloc(8 * UNIT).unwrap());
        assert_intact(&buffers);
    }
}

#[test]
fn d7_a_flipped_byte_on_disk_is_reported_and_never_returned() {
    let tops: [Box<dyn Backend>; 2] = [Box::new(HostBackend::new()), Box::new(Device::new())];
    for top in tops {
        let below = disk();
        let StorageKind::Disk(descriptor) = below.info().kind() else {
            panic!("a disk has a descriptor");
        };
        let mut options = OpenOptions::new();
        let path = format!("/proc/self/fd/{descriptor}");
        let file = options.read(true).write(true).open(path).unwrap();
        let tiers = on_demand().tier(top, 3 * UNIT).tier(below, 16 * UNIT);
        let tiers = tiers.build().unwrap();
        let buffers = units(&tiers, 8, Kept);

        let mut stored = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut stored, 0).unwrap();
        let found = stored.chunks(512).position(|it| it == bytes(1, 512));
        let offset = found.unwrap() * 512 + UNIT - 1;
        let write = |byte: u8| {
            file.write_all_at(&[byte], offset as u64).unwrap();
            file.sync_all().unwrap();
        };
        write(stored[offset] ^ 4);

        tiers.prefetch(&buffers[..2], PinOptions::new()).unwrap();
        tiers.settle(AMPLE).unwrap();
        let errors = [
            buffers[1].read().unwrap_err(),
            buffers[1].write().unwrap_err(),
            buffers[1].copy_to(&mut vec![0u8; UNIT]).unwrap_err(),
            (tiers.read_all(&buffers[..3], PinOptions::new())).unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Corrupt; 4]);
        assert_eq!(tiers.stats()[1].corrupt_reads, 5);
        assert_holds(&buffers[0].read().unwrap(), 0);

        write(stored[offset]);
        assert_intact(&buffers);
    }
}

/// Allocates, rewrites, prefetches and pins sets, going on after each error. Returns the buffers
/// whose last write succeeded, with their seeds.
fn exercise(tiers: &Tiers) -> Vec<(TieredBuffer, usize)> {
    let sized = |seed| Some((store(tiers, seed, UNIT - 100 * seed, Kept).ok()?, seed));
    let mut kept: Vec<_> = (0..8).filter_map(sized).collect();
    let _ = tiers.prefetch(kept.iter().map(|it| &it.0), PinOptions::new());
    let _ = tiers.read_all(kept.iter().take(2).map(|it| &it.0), PinOptions::new());
    kept.retain_mut(|(buffer, seed)| {
        let Ok(mut pin) = buffer.write() else {
            return true;
        };
        if let Ok(found) = read(&pin) {
            assert_holds(&found, *seed);
        }
        *seed += 100;
        pin.write_at(0, bytes(*seed, pin.size())).is_ok()
    });
    kept
}

#[test]
fn whichever_call_fails_no_kept_buffer_is_lost_and_nothing_leaks() {
    for n in 1.. {
        let faults = Faults::new();
        faults.fail_nth(n);
        let built = Tiers::builder()
            .tier(Faulty::new(Device::new(), &faults), 3 * UNIT)
            .tier(Faulty::new(HostBackend::new(), &faults), 2 * UNIT)
            .tier(Faulty::new(disk(), &faults), 128 * UNIT)
            .build();
        if let Ok(tiers) = built {
            let kept = exercise(&tiers);
            faults.fail_nth(0);
            tiers.settle(AMPLE).unwrap();
            assert!(kept.len() >= 7, "call {n}");
            for (buffer, seed) in kept {
                assert_holds(&buffer.read().unwrap(), seed);
            }
            assert_empty(&tiers);
        }
        assert!(faults.is_clean(), "call {n}");
        if faults.injected() == 0 {
            assert!(n > 40, "only {n} calls were made");
            break;
        }
    }
}
