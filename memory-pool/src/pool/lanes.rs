//! Freed memory that work on a stream may still be using.
//!
//! Each such stream has a *lane*. Freeing into it calls no driver. Only when memory is short is the
//! lane *sealed*, by recording one fence for all that it holds; when that fence has stopped, those
//! blocks become idle. A block's mark is the lane's round when it was freed, and sealing starts a
//! new round, so the fence covers exactly the blocks whose mark is not the current round.

use memory_core::{Fence, Stream};

use crate::placement::{BinId, HOLES, IDLE, NodeId, Placement};

/// Lanes beyond this many get no bin, which costs 16 KiB, and so no reuse before their fence.
const MOST_BINS: usize = 256;

enum Seal {
    Open,
    /// A thread is recording the fence, outside the lock.
    Recording,
    Sealed(Fence),
}

struct Lane {
    stream: Stream,
    round: u32,
    seal: Seal,
    /// Blocks that nobody may reuse yet, each with the round in which it was freed. The mark of
    /// such a node counts the lanes that it still waits for.
    waiting: Vec<(NodeId, u32)>,
}

/// A lane at one moment, for work outside the lock.
pub(super) struct Ticket {
    lane: usize,
    round: u32,
    pub(super) stream: Stream,
    /// `None` if the holder must record the fence and pass it to [`Lanes::seal`].
    pub(super) fence: Option<Fence>,
}

#[derive(Default)]
pub(super) struct Lanes {
    lanes: Vec<Option<Lane>>,
    /// The last round started. Lanes share the count, so a ticket cannot match a later lane.
    rounds: u32,
}

fn bin_of(lane: usize) -> Option<BinId> {
    (lane < MOST_BINS).then(|| HOLES + 1 + lane as BinId)
}

impl Lanes {
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn count(&self) -> usize {
        self.lanes.iter().flatten().count()
    }

    fn position(&self, stream: &Stream) -> Option<usize> {
        self.lanes
            .iter()
            .position(|lane| lane.as_ref().is_some_and(|lane| lane.stream == *stream))
    }

    /// The bin of memory that `stream` may reuse at once.
    pub(super) fn bin(&self, stream: &Stream) -> Option<BinId> {
        bin_of(self.position(stream)?)
    }

    fn open(&mut self, stream: &Stream, placement: &mut Placement) -> (usize, &mut Lane) {
        let index = self
            .position(stream)
            .or_else(|| self.lanes.iter().position(Option::is_none));
        let index = index.unwrap_or_else(|| {
            self.lanes.push(None);
            self.lanes.len() - 1
        });
        let lane = self.lanes[index].get_or_insert_with(|| {
            bin_of(index)
                .into_iter()
                .for_each(|bin| placement.ensure_bin(bin));
            Lane {
                stream: stream.clone(),
                round: self.rounds,
                seal: Seal::Open,
                waiting: Vec::new(),
            }
        });
        (index, lane)
    }

    /// Frees a taken node behind `streams`, of which there is at least one. If `reusable` and
    /// there is only one, that stream may have the node again at once.
    pub(super) fn free(
        &mut self,
        node: NodeId,
        streams: &[Stream],
        reusable: bool,
        placement: &mut Placement,
    ) {
        for stream in streams {
            let (index, lane) = self.open(stream, placement);
            match bin_of(index) {
                Some(bin) if reusable && streams.len() == 1 => {
                    placement.free(node, bin, lane.round);
                }
                _ => {
                    lane.waiting.push((node, lane.round));
                    *placement.mark(node) = streams.len() as u32;
                }
            }
        }
    }

    /// A ticket for each lane whose fence no other thread is recording. Open lanes start a round.
    pub(super) fn tickets(&mut self) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let Some(lane) = lane else { continue };
            let fence = match &lane.seal {
                Seal::Recording => continue,
                Seal::Sealed(fence) => Some(fence.clone()),
                Seal::Open => {
                    self.rounds = self.rounds.wrapping_add(1);
                    (lane.round, lane.seal) = (self.rounds, Seal::Recording);
                    None
                }
            };
            tickets.push(Ticket {
                lane: index,
                round: lane.round,
                stream: lane.stream.clone(),
                fence,
            });
        }
        tickets
    }

    fn lane_of(&mut self, ticket: &Ticket) -> Option<&mut Lane> {
        let lane = self.lanes.get_mut(ticket.lane)?.as_mut()?;
        (lane.round == ticket.round && lane.stream == ticket.stream).then_some(lane)
    }

    /// Stores the ticket's new fence, or opens the lane again if none could be recorded.
    pub(super) fn seal(&mut self, ticket: &Ticket) {
        if let Some(lane) = self.lane_of(ticket) {
            lane.seal = ticket.fence.clone().map_or(Seal::Open, Seal::Sealed);
        }
    }

    /// Makes idle what the ticket's fence, which has stopped, covers. The ticket holds the fence
    /// and the stream, so neither is destroyed under the lock.
    pub(super) fn ripen(&mut self, ticket: &Ticket, placement: &mut Placement) {
        let Some(lane) = self.lane_of(ticket) else {
            return;
        };
        lane.seal = Seal::Open;
        let current = lane.round;
        for (node, _) in lane.waiting.extract_if(.., |(_, round)| *round != current) {
            let lanes_left = placement.mark(node);
            *lanes_left -= 1;
            if *lanes_left == 0 {
                placement.free(node, IDLE, 0);
            }
        }
        let bin = bin_of(ticket.lane);
        let freed: Vec<NodeId> = bin
            .into_iter()
            .flat_map(|bin| placement.free_nodes(bin, 0))
            .collect();
        for node in freed {
            if *placement.mark(node) != current {
                placement.rebin(node, IDLE);
            }
        }
        if lane.waiting.is_empty() && bin.is_none_or(|bin| placement.is_empty(bin)) {
            self.lanes[ticket.lane] = None;
            while self.lanes.pop_if(|lane| lane.is_none()).is_some() {}
        }
    }
}
