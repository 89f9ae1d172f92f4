//! The buffers that one call names, which may repeat.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;

use memory_core_handles::{Error, Result};

use super::TieredBuffer;
use super::plan::Subject;
use super::runtime::Runtime;
use super::state::{Grant, Id, Mode};

pub(super) struct BufferSet<'a> {
    /// Each buffer once, in the order in which they were first named.
    pub(super) ids: Vec<Id>,
    /// For each buffer as it was named, its position in `ids`.
    positions: Vec<usize>,
    /// The ids mean these buffers only while their handles are borrowed.
    handles: PhantomData<&'a TieredBuffer>,
}

impl<'a> BufferSet<'a> {
    pub(super) fn new(
        tiers: &Arc<Runtime>,
        buffers: impl IntoIterator<Item = &'a TieredBuffer>,
    ) -> Result<Self> {
        let (mut ids, mut positions, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
        for (index, buffer) in buffers.into_iter().enumerate() {
            if !Arc::ptr_eq(&buffer.tiers, tiers) {
                let error = Error::invalid("pin", "the buffer belongs to other tiers");
                return Err(error.with_index(index));
            }
            positions.push(*seen.entry(buffer.id).or_insert_with(|| {
                ids.push(buffer.id);
                ids.len() - 1
            }));
        }
        Ok(Self {
            ids,
            positions,
            handles: PhantomData,
        })
    }

    fn first_repeat(&self) -> Option<usize> {
        (0..self.positions.len()).find(|&index| self.positions[index] != index)
    }

    pub(super) fn subject(&self, mode: Mode) -> Result<Subject> {
        match self.first_repeat().filter(|_| mode == Mode::Write) {
            Some(index) => {
                let error = Error::invalid("pin", "the buffer is named twice for writing");
                Err(error.with_index(index))
            }
            None => Ok(Subject::Existing(self.ids.clone(), mode)),
        }
    }

    /// Turns the outcome for `ids` into that for the buffers as they were named.
    pub(super) fn in_order(
        &self,
        tiers: &Runtime,
        grants: Result<Vec<Grant>>,
    ) -> Result<Vec<Grant>> {
        let grants = grants.map_err(|error| {
            let index = self
                .positions
                .iter()
                .position(|&it| Some(it) == error.index());
            error.with_index(index)
        })?;
        if self.first_repeat().is_none() {
            return Ok(grants);
        }
        let mut grants: Vec<_> = grants.into_iter().map(Some).collect();
        let state = &mut tiers.engine().lock()?.state;
        let grant = |&position: &usize| {
            grants[position].take().unwrap_or_else(|| {
                let id = self.ids[position];
                state.lock(id, Mode::Read);
                state.pin(id);
                state.grant(id, Mode::Read)
            })
        };
        Ok(self.positions.iter().map(grant).collect())
    }
}
