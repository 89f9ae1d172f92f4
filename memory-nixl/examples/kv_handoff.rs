//! A prefill process hands a request's KV blocks to a decode process, which it starts itself.
//!
//! The two exchange metadata and descriptors through a pipe, where a real server has its own RPC.
//! The blocks themselves go through NIXL. `cargo xtask test-nixl` runs this.
#![allow(unsafe_code)]

use std::env;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use memory_core::NixlDescriptor;
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlBackend};
use memory_pool::TensorBlockPool;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;
/// An agent's metadata, and where a request's blocks are.
type Offer = (Vec<u8>, Vec<NixlDescriptor>);

const BLOCK: usize = 256 << 10;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Outcome {
    match env::args().nth(1).as_deref() {
        Some("decode") => decode(),
        _ => prefill(),
    }
}

/// The pool is one allocation, so it is registered once.
fn kv_cache(agent: &NixlAgent) -> Result<TensorBlockPool, Error> {
    let registered = NixlBackend::new(HostBackend::new(), agent.clone());
    TensorBlockPool::new(registered, BLOCK, 64)
}

fn keys_and_values(position: usize) -> Vec<u32> {
    let words = BLOCK / size_of::<u32>();
    (0..words)
        .map(|word| (position * words + word) as u32)
        .collect()
}

fn prefill() -> Outcome {
    let agent = NixlAgent::new("prefill")?;
    let cache = kv_cache(&agent)?;
    let mut blocks = cache.alloc_many("request-7", 12)?;
    for (position, block) in blocks.iter_mut().enumerate() {
        block.write_at(0, &keys_and_values(position))?;
    }

    let ranges = blocks.iter().filter_map(|block| block.nixl_descriptor());
    // SAFETY: the decoder only reads these blocks, and they stay as they are until it says so.
    let offer: Offer = (unsafe { agent.metadata() }?, ranges.collect());
    let mut decoder = Command::new(env::current_exe()?)
        .arg("decode")
        .stdin(Stdio::piped())
        .spawn()?;
    let mut pipe = decoder.stdin.take().ok_or("no pipe")?;
    writeln!(pipe, "{}", serde_json::to_string(&offer)?)?;

    let receipt = match agent.wait_for_notification(PATIENCE) {
        Ok(receipt) => receipt,
        Err(error) => {
            // The decoder may yet read the blocks, so they must not be reused.
            std::mem::forget(blocks);
            return Err(error.into());
        }
    };
    drop(blocks);
    let request = String::from_utf8_lossy(&receipt.message);
    println!(
        "prefill: {} has {request}, so its blocks are free",
        receipt.peer
    );

    drop(pipe);
    match decoder.wait()? {
        status if status.success() => Ok(()),
        status => Err(format!("the decoder ended with {status}").into()),
    }
}

fn decode() -> Outcome {
    let agent = NixlAgent::new("decode")?;
    let cache = kv_cache(&agent)?;
    let mut lines = io::stdin().lines();
    let (metadata, theirs): Offer = serde_json::from_str(&lines.next().ok_or("no offer")??)?;
    // SAFETY: the metadata is that of the process that started this one.
    let prefill = unsafe { agent.connect(&metadata) }?;

    let ours = cache.alloc_many("request-7", theirs.len())?;
    let pairs = theirs.into_iter().zip(ours).collect();
    let pairs = prefill.read(pairs, Some(b"request-7")).wait(PATIENCE)?;

    let mut found = keys_and_values(0);
    for (position, (_, block)) in pairs.iter().enumerate() {
        block.read_at(0, &mut found)?;
        if found != keys_and_values(position) {
            return Err(format!("block {position} has the wrong bytes").into());
        }
    }
    println!("decode: read and checked {} blocks of 256 KiB", pairs.len());

    // An agent that went now could take its unsent notification along.
    lines.for_each(drop);
    Ok(())
}
