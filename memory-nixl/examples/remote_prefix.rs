//! One process fetches a prefix from another's cache, which it starts itself.
//!
//! The two exchange keys and descriptors through pipes, where a real server has its own RPC and
//! knows from the other's events what to ask for. The blocks go through NIXL, from one top tier
//! straight into the other. `cargo xtask test-nixl` runs this.
#![allow(unsafe_code)]

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use memory_core::NixlDescriptor;
use memory_disk::DiskBackend;
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlBackend};
use memory_pool::{FetchOptions, KeyHasher, PrefixCache};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;
/// An agent's metadata, and where the blocks of a prefix are.
type Offer = (Vec<u8>, Vec<NixlDescriptor>);

const BLOCK: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Outcome {
    match env::args().nth(1).as_deref() {
        Some("owner") => owner(),
        _ => requester(),
    }
}

/// The top tier is one allocation, so it is registered once.
fn cache(agent: &NixlAgent) -> Result<PrefixCache, Error> {
    let registered = NixlBackend::new(HostBackend::new(), agent.clone());
    PrefixCache::builder(1, BLOCK)
        .tier(registered, 16 * BLOCK)
        .tier(DiskBackend::new(env::temp_dir())?, 64 * BLOCK)
        .build()
}

fn prompt(topic: u32, blocks: usize) -> Vec<u128> {
    KeyHasher::new("a secret that both share").keys(&vec![topic; 16 * blocks], 16)
}

fn keys_and_values(key: u128) -> Vec<u8> {
    key.to_le_bytes().repeat(BLOCK / 16)
}

fn owner() -> Outcome {
    let agent = NixlAgent::new("owner")?;
    let cache = cache(&agent)?;
    // The later prompts push the first one to disk.
    for keys in [prompt(1, 12), prompt(2, 12), prompt(3, 12)] {
        let mut lease = cache.fetch_with(&keys, FetchOptions::new().with_blocks(keys.len()))?;
        for (position, &key) in keys.iter().enumerate() {
            lease
                .block_mut(position)?
                .write_at(0, &keys_and_values(key))?;
        }
        lease.publish(&keys)?;
    }

    for request in io::stdin().lines() {
        let lease = cache.fetch(&serde_json::from_str::<Vec<u128>>(&request?)?)?;
        let mut ranges = Vec::new();
        for position in 0..lease.len() {
            ranges.extend(lease.block(position)?.nixl_descriptor());
        }
        // SAFETY: the requester only reads these blocks, and the lease lasts until it says so.
        let offer: Offer = (unsafe { agent.metadata() }?, ranges);
        println!("{}", serde_json::to_string(&offer)?);
        if let Err(error) = agent.wait_for_notification(PATIENCE) {
            // The requester may yet read the blocks, so they must not be reused.
            std::mem::forget(lease);
            return Err(error.into());
        }
    }
    Ok(())
}

fn requester() -> Outcome {
    let agent = NixlAgent::new("requester")?;
    let (cache, keys) = (cache(&agent)?, prompt(1, 15));
    let mut child = Command::new(env::current_exe()?)
        .arg("owner")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut requests = child.stdin.take().ok_or("no pipe")?;
    let mut replies = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();

    let mut lease = cache.fetch(&keys)?;
    let local = lease.published();
    writeln!(requests, "{}", serde_json::to_string(&keys[local..])?)?;
    // NIXL's libraries may log to the same pipe.
    let offer = replies.find_map(|line| serde_json::from_str::<Offer>(&line.ok()?).ok());
    let (metadata, theirs) = offer.ok_or("the owner made no offer")?;
    // SAFETY: the metadata is that of the process that this one started.
    let owner = unsafe { agent.connect(&metadata) }?;

    lease.alloc(theirs.len())?;
    let mut pairs = Vec::new();
    for (position, range) in (local..).zip(theirs) {
        pairs.push((range, lease.block_mut(position)?));
    }
    drop(owner.read(pairs, Some(b"done")).wait(PATIENCE)?);
    lease.publish(&keys[..lease.len()])?;
    drop(lease);

    let (lease, mut found) = (cache.fetch(&keys)?, vec![0u8; BLOCK]);
    assert_eq!(lease.published(), 12);
    for (position, &key) in keys[..12].iter().enumerate() {
        lease.block(position)?.read_at(0, &mut found)?;
        assert!(found == keys_and_values(key), "block {position} is wrong");
    }
    println!("fetched and checked 12 of 15 blocks, which were on the other process's disk");

    drop(requests);
    match child.wait()? {
        status if status.success() => Ok(()),
        status => Err(format!("the owner ended with {status}").into()),
    }
}
