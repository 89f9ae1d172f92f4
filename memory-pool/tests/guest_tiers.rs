//! The tiers on a file system that really fills up.

use std::env;

use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_pool::Tiers;
use memory_pool::prelude::*;

const SIZE: usize = 256 << 10;

#[test]
#[ignore = "needs the small file systems of `cargo xtask test-numa`"]
fn guest_a_really_full_disk_gives_an_error_and_loses_no_kept_buffer() {
    for variable in ["MEMORY_TEST_SMALL_EXT4", "MEMORY_TEST_SMALL_TMPFS"] {
        let disk = DiskBackend::new(env::var(variable).unwrap()).unwrap();
        let builder = Tiers::builder().tier(HostBackend::new(), 8 * SIZE);
        let tiers = builder.tier(disk, 64 << 20).build().unwrap();
        let mut buffers = Vec::new();
        let error = loop {
            match tiers.alloc(SIZE) {
                Ok(mut pin) => {
                    pin.fill_bytes(buffers.len() as u8).unwrap();
                    buffers.push(pin.unpin());
                }
                Err(error) => break error,
            }
        };
        println!("{} buffers, then: {error}", buffers.len());
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("No space left"), "{error}");
        assert!(buffers.len() > 16);

        for round in 0..2 {
            for (index, buffer) in buffers.iter().enumerate() {
                let mut pin = buffer.write().unwrap();
                assert!(pin.as_bytes().unwrap() == vec![(index + round) as u8; SIZE]);
                pin.fill_bytes((index + round + 1) as u8).unwrap();
            }
        }
        buffers.truncate(8);
        buffers.extend((0..8).map(|_| tiers.alloc(SIZE).unwrap().unpin()));
    }
}
