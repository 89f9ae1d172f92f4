//! Opening safetensors files, whole and damaged, and reading their tensors.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use memory_disk::SafetensorsFile;
use memory_disk::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::exercise::{MIB, aligned, every_mode, folder, pattern};

/// The name, type, shape and size of each tensor. The bytes leave most of them at odd offsets.
const TENSORS: [(&str, Dtype, &[usize], usize); 8] = [
    ("scalar", Dtype::F32, &[], 4),
    ("matrix", Dtype::BF16, &[3, 70_001], 420_006),
    ("a.empty", Dtype::U8, &[0, 7], 0),
    ("b.byte", Dtype::U8, &[1], 1),
    ("c.long", Dtype::U8, &[3 * MIB + 1], 3 * MIB + 1),
    ("d.sector", Dtype::U8, &[4096], 4096),
    ("e.last", Dtype::U8, &[200_003], 200_003),
    ("f.empty", Dtype::U8, &[0], 0),
];

/// A file as the format's own crate writes it.
fn model() -> Vec<u8> {
    let contents = TENSORS.map(|(.., size)| pattern(size, size));
    let views = (TENSORS.iter().zip(&contents)).map(|((name, dtype, shape, _), bytes)| {
        (
            name,
            TensorView::new(*dtype, shape.to_vec(), bytes).unwrap(),
        )
    });
    let metadata = [("format".to_owned(), "pt".to_owned())];
    safetensors::serialize(views, Some(metadata.into_iter().collect())).unwrap()
}

fn with_header(json: &str, data: usize) -> Vec<u8> {
    let length = (json.len() as u64).to_le_bytes();
    [&length, json.as_bytes(), &vec![0; data]].concat()
}

#[test]
fn every_tensor_reads_right_at_any_address_in_every_mode() -> Result<(), Error> {
    let folder = folder();
    let path = folder.path().join("model");
    fs::write(&path, model()).unwrap();
    for options in every_mode() {
        let file = SafetensorsFile::open_with(&path, options)?;
        assert_eq!(file.tensors().len(), TENSORS.len());
        for (tensor, (name, dtype, shape, size)) in file.tensors().iter().zip(TENSORS) {
            assert_eq!((tensor.name(), tensor.dtype()), (name, &*dtype.to_string()));
            assert_eq!((tensor.shape(), tensor.size()), (shape, size));
            // The second address is in step with the file, so the whole sectors move in place.
            for skip in [0, tensor.addr() % 4096] {
                let mut block = aligned(&vec![0xee; skip + size + 4096]);
                copy(tensor, &mut block.part_mut(skip, size)?)?;
                let expected = [vec![0xee; skip], pattern(size, size), vec![0xee; 4096]];
                assert!(block.as_bytes()? == expected.concat(), "{name} at {skip}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_file_is_left_untouched_and_a_tensor_keeps_it_open() -> Result<(), Error> {
    let folder = folder();
    let path = folder.path().join("model");
    let json = r#"{"w":{"dtype":"U8","shape":[1000000],"data_offsets":[0,1000000]}}"#;
    fs::write(&path, with_header(json, 0)).unwrap();
    // Its tensor is a hole, which a file that is opened for writing would have reserved.
    let file = File::options().write(true).open(&path).unwrap();
    file.set_len(8 + json.len() as u64 + 1_000_000).unwrap();
    file.sync_all().unwrap();
    let status = || file.metadata().map(|it| (it.blocks(), it.ctime_nsec()));
    let before = status().unwrap();

    let tensor = SafetensorsFile::open(&path)?.tensors()[0].clone();
    let (_, bytes) = start_copy(tensor, vec![1u8; 1_000_000]).wait(Deadline::NEVER)?;
    assert!(bytes.iter().all(|&byte| byte == 0));
    assert_eq!(status().unwrap(), before);
    Ok(())
}

#[test]
fn a_file_with_no_tensors_opens() {
    let folder = folder();
    let path = folder.path().join("model");
    fs::write(&path, with_header("{}", 0)).unwrap();
    assert!(SafetensorsFile::open(&path).unwrap().tensors().is_empty());
}

#[test]
fn a_damaged_file_is_refused_with_its_name_and_its_fault() {
    let (folder, whole) = (folder(), model());
    let path = folder.path().join("damaged");
    let tensor = |dtype: &str, shape: &str, offsets: &str| {
        let fields = format!(r#""dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}"#);
        with_header(&format!(r#"{{"w":{{{fields}}}}}"#), 8)
    };
    let huge = format!("[{0},{0}]", u64::MAX);
    for (bytes, fault) in [
        (Vec::new(), "too short"),
        (whole[..7].to_vec(), "too short"),
        (whole[..100].to_vec(), "header claims"),
        (vec![0xff; 100], "header claims"),
        (whole[..whole.len() - 1].to_vec(), "header lists"),
        ([&whole[..], &[0]].concat(), "header lists"),
        (with_header("", 0), "EOF"),
        (with_header("version https://git-lfs", 0), "expected"),
        (tensor("F99", "[2]", "[0,8]"), "F99"),
        (tensor("F32", "[3]", "[0,8]"), "shape"),
        (tensor("F32", "[1]", "[4,8]"), "offset"),
        (tensor("F32", &huge, "[0,8]"), "overflow"),
    ] {
        fs::write(&path, bytes).unwrap();
        let error = SafetensorsFile::open(&path).unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Corrupt, "{text}");
        assert!(text.contains("damaged") && text.contains(fault), "{text}");
    }
    for path in [folder.path(), &folder.path().join("missing")] {
        let text = SafetensorsFile::open(path).unwrap_err().to_string();
        assert!(text.contains(path.to_str().unwrap()), "{text}");
    }
}

#[test]
fn a_file_that_is_cut_while_open_fails_the_tensors_that_it_has_lost() {
    let folder = folder();
    let path = folder.path().join("model");
    for options in every_mode() {
        fs::write(&path, model()).unwrap();
        let file = SafetensorsFile::open_with(&path, options).unwrap();
        let writer = File::options().write(true).open(&path).unwrap();
        writer.set_len(2 * MIB as u64 + 5).unwrap();
        for tensor in file.tensors() {
            let mut bytes = vec![0u8; tensor.size()];
            match copy(tensor, &mut bytes) {
                Ok(()) => assert!(bytes == pattern(bytes.len(), bytes.len()), "{tensor:?}"),
                Err(error) => {
                    assert!(tensor.addr() + tensor.size() > 2 * MIB, "{error}");
                    assert!(error.to_string().contains("ends early"), "{error}");
                }
            }
        }
    }
}
