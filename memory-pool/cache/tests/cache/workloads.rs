//! Generated requests of different shapes.

use crate::Random;

pub(crate) type Requests = Vec<Vec<u128>>;

impl Random {
    fn fresh(&mut self, least: usize, most: usize) -> Vec<u128> {
        let blocks = least + self.below(most - least + 1);
        (0..blocks).map(|_| self.next().into()).collect()
    }

    /// One system prompt, and a question that is never asked again.
    pub(crate) fn shared_prompt(&mut self, requests: usize) -> Requests {
        let prompt = self.fresh(10, 10);
        (0..requests)
            .map(|_| [prompt.clone(), self.fresh(1, 8)].concat())
            .collect()
    }

    /// `live` conversations of so many `turns`, each of which reads all of the turns before it.
    pub(crate) fn chats(&mut self, requests: usize, live: usize, turns: usize) -> Requests {
        let mut chats: Vec<_> = (0..live)
            .map(|_| (vec![1], 1 + self.below(turns)))
            .collect();
        let turn = |_| {
            let (keys, left) = &mut chats[self.below(live)];
            if *left == 0 {
                (*keys, *left) = (vec![1], turns);
            }
            *left -= 1;
            keys.extend(self.fresh(1, 3));
            keys.clone()
        };
        (0..requests).map(turn).collect()
    }

    /// Questions about documents, some of which are far more popular than others.
    pub(crate) fn documents(&mut self, requests: usize, count: usize) -> Requests {
        let documents: Requests = (0..count).map(|_| self.fresh(4, 16)).collect();
        let ask = |_| {
            let rank = (count as f64).powf(self.below(1000) as f64 / 1000.0) as usize;
            [documents[rank - 1].clone(), self.fresh(1, 2)].concat()
        };
        (0..requests).map(ask).collect()
    }

    /// Short conversations, and in every third stretch documents that are read once.
    pub(crate) fn scans(&mut self, requests: usize) -> Requests {
        let mut all = self.chats(requests, 30, 8);
        let stretches = all.chunks_mut(150).skip(2).step_by(3);
        stretches
            .flatten()
            .for_each(|keys| *keys = self.fresh(16, 16));
        all
    }

    /// The same documents in the same order, again and again.
    pub(crate) fn cycle(&mut self, requests: usize, count: usize) -> Requests {
        let documents: Requests = (0..count).map(|_| self.fresh(10, 10)).collect();
        documents.into_iter().cycle().take(requests).collect()
    }

    /// Each prompt is sent once more soon after, so that a second use means no third.
    pub(crate) fn retries(&mut self, requests: usize) -> Requests {
        let prompts: Requests = (0..requests / 2).map(|_| self.fresh(10, 10)).collect();
        let pair =
            |at: usize| [at, at.saturating_sub(self.below(40))].map(|it| prompts[it].clone());
        (0..prompts.len()).flat_map(pair).collect()
    }
}
