//! Named, scratch and mapped files.
#![allow(unsafe_code)]

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::Arc;
use std::time::SystemTime;

use memory_core::{NixlCompatible, NixlMemType, StorageKind};
use memory_disk::prelude::*;
use memory_disk::{DiskOptions, DiskStorage, Fallback, MappedFile};

use crate::child;
use crate::exercise::*;

#[test]
fn d8_an_existing_file_is_opened_whole_and_stays() {
    let folder = folder();
    let (path, bytes) = (folder.path().join("old"), pattern(1, 10_001));
    fs::write(&path, &bytes).unwrap();
    for file in [DiskStorage::named(&path, 10), DiskStorage::open(&path)] {
        assert!(contents(&file.unwrap()).unwrap() == bytes);
    }
    assert!(fs::read(&path).unwrap() == bytes);
}

#[test]
fn a_named_file_is_padded_and_only_cut_or_removed_when_asked() {
    let folder = folder();
    let path = folder.path().join("file");
    fs::write(&path, "abcdef").unwrap();
    DiskStorage::named(&path, 8).unwrap().sync().unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"abcdef\0\0");
    let cut = DiskStorage::named_with(&path, 3, DiskOptions::new().with_truncate(true));
    assert_eq!(fs::read(&path).unwrap(), b"abc");
    cut.unwrap().remove().unwrap();
    assert!(!path.exists());
}

#[test]
fn a_file_that_took_over_the_name_is_not_removed() {
    let folder = folder();
    let path = folder.path().join("file");
    let first = DiskStorage::named(&path, 1).unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(&path, "second").unwrap();
    assert_eq!(first.remove().unwrap_err().kind(), ErrorKind::Stale);
    assert!(path.exists());
}

#[test]
fn what_is_not_a_regular_file_is_refused() {
    let folder = folder();
    let (missing, pipe) = (folder.path().join("missing"), folder.path().join("pipe"));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for path in [&missing, &pipe, folder.path()] {
        let error = DiskStorage::open(path).unwrap_err().to_string();
        assert!(error.contains(path.to_str().unwrap()), "{error}");
    }
    assert!(!missing.exists());
}

#[test]
fn a_scratch_file_is_zeroed_reserved_and_bounded() {
    let folder = folder();
    let mut file = DiskStorage::scratch(&folder, MIB + 1).unwrap();
    assert!(taken(file.storage_kind()) > MIB && file.path().is_none());
    assert!(contents(&file).unwrap() == vec![0; MIB + 1]);
    let beyond = file.write_at(MIB, b"xy").unwrap_err();
    assert_eq!(beyond.kind(), ErrorKind::InvalidInput);
    assert_eq!(entries(&folder), 0);
}

#[test]
fn empty_files_work_and_impossible_ones_are_refused() {
    let folder = folder();
    let path = folder.path().join("empty");
    assert_eq!(
        contents(&DiskStorage::scratch(&folder, 0).unwrap()).unwrap(),
        b""
    );
    assert_eq!(
        MappedFile::scratch(&folder, 0).unwrap().as_bytes().unwrap(),
        b""
    );
    assert_eq!(MappedFile::named(&path, 0).unwrap().size(), 0);
    let huge = DiskStorage::scratch(&folder, usize::MAX - 3).unwrap_err();
    assert_eq!(huge.kind(), ErrorKind::InvalidInput);
}

#[test]
fn many_files_cost_one_descriptor_each() {
    child::alone(|| {
        let (folder, before) = (folder(), entries("/proc/self/fd"));
        let open = |_| DiskStorage::scratch(&folder, 4096).unwrap();
        let files: Vec<_> = (0..50).map(open).collect();
        assert!(entries("/proc/self/fd") - before <= files.len() + 2);
    });
}

#[test]
fn files_describe_themselves_and_downcast() {
    let file = DiskStorage::scratch(folder(), 5000).unwrap();
    let range = file.nixl_range().unwrap();
    assert_eq!(
        (range.addr, range.size, range.mem_type),
        (0, 5000, NixlMemType::File)
    );
    let file: Arc<dyn MemoryDescriptor> = Arc::new(file);
    assert_eq!(file.storage_kind(), StorageKind::Disk(range.device_id));
    assert!(file.as_any().is::<DiskStorage>() && file.nixl_descriptor().is_none());
    let mapped: Arc<dyn MemoryDescriptor> = Arc::new(MappedFile::scratch(folder(), 1).unwrap());
    assert!(mapped.as_any().is::<MappedFile>());
}

#[test]
fn a_mapped_scratch_file_gives_slices_and_feeds_direct_io() {
    let folder = folder();
    let mut mapped = MappedFile::scratch(&folder, MIB).unwrap();
    mapped
        .as_bytes_mut()
        .unwrap()
        .copy_from_slice(&pattern(2, MIB));
    let mut file = DiskStorage::scratch(&folder, MIB).unwrap();
    copy(&mapped, &mut file).unwrap();
    mapped.fill_bytes(0).unwrap();
    copy(&file, &mut mapped).unwrap();
    assert!(mapped.as_bytes().unwrap() == pattern(2, MIB));
}

#[test]
fn a_mapped_named_file_gives_no_slice_and_survives_truncation() {
    let folder = folder();
    let path = folder.path().join("shared");
    let mut mapped = MappedFile::named(&path, 10_000).unwrap();
    mapped.write_at(9000, b"a").unwrap();
    // SAFETY: both bytes are inside the mapping, and nothing else has the file open.
    unsafe { *mapped.as_ptr().add(9001) = *mapped.as_ptr().add(9000) + 1 };
    mapped.sync().unwrap();
    assert_eq!(&fs::read(&path).unwrap()[9000..9002], b"ab");
    let refusal = mapped.as_bytes().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotAddressable);

    fs::write(&path, "").unwrap();
    assert_eq!(contents(&mapped).unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn a_file_that_may_not_be_written_opens_and_refuses_only_writes() {
    child::alone(|| {
        // Not in the build folder, which another user may be unable to reach.
        let folder = tempfile::tempdir().unwrap();
        let (path, pipe) = (folder.path().join("weights"), folder.path().join("pipe"));
        let mut bytes = pattern(1, 10_001);
        fs::write(&path, &bytes).unwrap();
        // It is sparse, and ends inside a sector.
        bytes.resize(MIB + 5, 0);
        let sparse = fs::File::options().write(true).open(&path).unwrap();
        sparse.set_len(bytes.len() as u64).unwrap();
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        for (path, mode) in [(folder.path(), 0o755), (&path, 0o444), (&pipe, 0o444)] {
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
        // Permissions do not bind root, so it acts as `nobody`. For others the change fails.
        // SAFETY: the call takes no memory.
        let user = unsafe { libc::geteuid() };
        // SAFETY: as above.
        unsafe { libc::seteuid(65_534) };

        let refused = |outcome: Result<(), Error>| {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PermissionDenied);
        };
        for options in every_mode() {
            let mut file = DiskStorage::open_with(&path, options).unwrap();
            assert!(
                file.io_mode()
                    .fallbacks()
                    .contains(&Fallback::NoWriteAccess)
            );
            refused(file.write_at(0, b"x"));
            refused(file.fill_bytes(1));
            file.sync().unwrap();
            assert!(contents(&file).unwrap() == bytes);
        }
        let mut mapped = MappedFile::open(&path).unwrap();
        refused(mapped.write_at(0, b"x"));
        assert!(contents(&mapped).unwrap() == bytes);
        // SAFETY: the byte is inside the mapping, and nothing changes the file.
        assert_eq!(unsafe { *mapped.as_ptr().add(10_000) }, bytes[10_000]);
        refused(DiskStorage::named(&path, 2 * MIB).map(drop));
        assert_eq!(
            DiskStorage::open(&pipe).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        // SAFETY: as above.
        unsafe { libc::seteuid(user) };
    });
}

#[test]
fn a_sparse_file_is_reserved_whatever_space_it_has_further_on() {
    let folder = folder();
    let cut = fs::File::create(folder.path().join("cut")).unwrap();
    cut.write_all_at(&pattern(1, 2 * MIB), 4 * MIB as u64)
        .unwrap();
    let kept = fs::File::create(folder.path().join("kept")).unwrap();
    kept.set_len(MIB as u64).unwrap();
    let past_the_end = nix::fcntl::FallocateFlags::FALLOC_FL_KEEP_SIZE;
    nix::fcntl::fallocate(&kept, past_the_end, MIB as _, MIB as _).unwrap();
    for (name, reserved) in [("cut", MIB), ("kept", 2 * MIB)] {
        let options = DiskOptions::new().with_truncate(true);
        let file = DiskStorage::named_with(folder.path().join(name), MIB, options).unwrap();
        assert!(taken(file.storage_kind()) >= reserved, "{name}");
        assert!(contents(&file).unwrap() == vec![0; MIB]);
    }
}

#[test]
fn opening_a_file_keeps_its_modification_time() {
    let folder = folder();
    let path = folder.path().join("sparse");
    let file = fs::File::create(&path).unwrap();
    file.set_len(MIB as u64).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    for _ in 0..2 {
        DiskStorage::open(&path).unwrap();
        assert_eq!(
            file.metadata().unwrap().modified().unwrap(),
            SystemTime::UNIX_EPOCH
        );
    }
}
