//! The payload of a receive's clear-to-send.

use bytemuck::{Pod, Zeroable};

use crate::engine::raw::Frame;
use crate::link::RemoteKey;
use crate::wire::{Le32, Le64};

/// Where the sender is to have the data go.
#[derive(Clone, Copy)]
pub enum Target {
    Slots,
    Window(RemoteKey),
    /// To a receive that is offloaded, and has this id.
    Offloaded(u64),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WithWindow {
    refusals: Le32,
    window: RemoteKey,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WithReceiveId {
    refusals: Le32,
    receive_id: Le64,
}

/// How many transfers with the same peer and tag were refused before the receive, and then its
/// target. The length tells which kind that is.
pub struct CtsPayload {
    fields: WithWindow,
    len: usize,
}

impl CtsPayload {
    #[inline]
    pub fn new(refusals: u32, target: Target) -> Self {
        let refusals = Le32::new(refusals);
        let mut fields = WithWindow { refusals, window: RemoteKey::zeroed() };
        let len = match target {
            Target::Slots => size_of::<Le32>(),
            Target::Window(window) => {
                fields.window = window;
                size_of::<WithWindow>()
            }
            Target::Offloaded(receive_id) => {
                let start = &mut bytemuck::bytes_of_mut(&mut fields)[..size_of::<WithReceiveId>()];
                *bytemuck::from_bytes_mut(start) =
                    WithReceiveId { refusals, receive_id: Le64::new(receive_id) };
                size_of::<WithReceiveId>()
            }
        };
        Self { fields, len }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::bytes_of(&self.fields)[..self.len]
    }

    /// What [`CtsPayload::new`] was given, or `None` if the payload has none of the lengths.
    #[inline]
    pub fn parse(frame: &Frame) -> Option<(u32, Target)> {
        let window = |it: WithWindow| (it.refusals.get(), Target::Window(it.window));
        let receive_id =
            |it: WithReceiveId| (it.refusals.get(), Target::Offloaded(it.receive_id.get()));
        let bare = frame.read().map(|refusals: Le32| (refusals.get(), Target::Slots));
        bare.or_else(|| frame.read().map(window)).or_else(|| frame.read().map(receive_id))
    }
}
