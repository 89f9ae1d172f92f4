//! A second process with a registered pool, which is the current test run again.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use memory_core::NixlDescriptor;
use memory_host::HostBackend;
use memory_nixl::prelude::*;
use memory_nixl::{NixlAgent, NixlBackend, Peer};
use memory_pool::Pool;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
const ROLE: &str = "MEMORY_NIXL_TEST_CHILD";

pub(crate) fn is_child() -> bool {
    env::var_os(ROLE).is_some()
}

pub(crate) fn this_test_again() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]);
    command.env(ROLE, "1");
    command
}

pub(crate) fn require_loopback() {
    let devices = env::var("UCX_NET_DEVICES");
    assert_eq!(devices.as_deref(), Ok("lo"), "run `cargo xtask test-nixl`");
}

pub(crate) fn agent(name: &str) -> NixlAgent {
    require_loopback();
    NixlAgent::new(name).unwrap()
}

pub(crate) fn pool(agent: &NixlAgent) -> Memory<Pool> {
    Memory::new(Pool::new(NixlBackend::new(HostBackend::new(), agent.clone())).unwrap())
}

pub(crate) fn pattern(seed: usize, size: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at + seed * 17) as u8).collect();
    period.repeat(size.div_ceil(251))[..size].to_vec()
}

pub(crate) fn filled<B: Backend>(memory: &Memory<B>, seed: usize, size: usize) -> Block {
    let request = Request::new(size).with_align(4096);
    let mut block = memory.alloc_with(request).unwrap();
    block.write_at(0, &pattern(seed, size)).unwrap();
    block
}

pub(crate) fn holds(region: &impl Region, seed: usize) -> bool {
    let mut found = vec![0; region.span().size()];
    region.read_at(0, &mut found).unwrap();
    found == pattern(seed, found.len())
}

pub(crate) struct Partner {
    process: Child,
    pub(crate) peer: Peer,
    /// Block `i` starts out with the pattern `i`.
    pub(crate) blocks: Vec<NixlDescriptor>,
}

impl Partner {
    /// Starts the partner, with blocks of these sizes. In the partner it serves and gives `None`.
    ///
    /// For each notification `[i, seed]` the partner answers whether block `i` holds that pattern.
    pub(crate) fn start(agent: &NixlAgent, sizes: &[usize]) -> Option<Self> {
        if is_child() {
            serve(sizes);
            return None;
        }
        let mut command = this_test_again();
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = piped.spawn().unwrap();
        // SAFETY: the partner only sends notifications.
        let ours = serde_json::to_string(&unsafe { agent.metadata() }.unwrap()).unwrap();
        writeln!(process.stdin.as_mut().unwrap(), "{ours}").unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        let offer = lines.find_map(|line| Some(line.ok()?.split_once("offer ")?.1.to_owned()));
        let (metadata, blocks): (Vec<u8>, _) = serde_json::from_str(&offer.unwrap()).unwrap();
        // SAFETY: the metadata is the partner's own.
        let peer = unsafe { agent.connect(&metadata) }.unwrap();
        Some(Self {
            process,
            peer,
            blocks,
        })
    }

    pub(crate) fn freeze(&self) {
        let pid = Pid::from_raw(self.process.id() as i32);
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
    }

    pub(crate) fn thaw(&self) {
        kill(Pid::from_raw(self.process.id() as i32), Signal::SIGCONT).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        self.kill();
    }
}

fn serve(sizes: &[usize]) {
    let agent = agent("partner");
    let pool = pool(&agent);
    let fill = |(seed, &size)| filled(&pool, seed, size);
    let blocks: Vec<_> = sizes.iter().enumerate().map(fill).collect();
    let line = io::stdin().lines().next().unwrap().unwrap();
    let metadata: Vec<u8> = serde_json::from_str(&line).unwrap();
    // SAFETY: the metadata is the test's own. The blocks live until this process is killed, and
    // are read here only when the test, which has no transfer running then, asks.
    let (test, ours) = unsafe { (agent.connect(&metadata).unwrap(), agent.metadata().unwrap()) };
    let ranges: Vec<_> = blocks.iter().map(Block::nixl_descriptor).collect();
    println!("offer {}", serde_json::to_string(&(ours, ranges)).unwrap());
    while let Ok(question) = agent.wait_for_notification(PATIENCE) {
        let answer = match question.message[..] {
            [index, seed] => holds(&blocks[usize::from(index)], seed.into()),
            _ => false,
        };
        test.notify(answer.to_string().as_bytes()).unwrap();
    }
}
