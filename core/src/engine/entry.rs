//! The engine's entry points, where a caller promises that memory stays valid. Each hands the
//! memory to a type of [`raw`](super::raw), and all that follows is safe code.

#![allow(unsafe_code)]

use super::check::CheckedCommand;
use super::raw::{CallBuffers, Scratch};
use super::{Command, Config, Engine, Location, Refusal, Token, Transport};
use crate::memory::View;

impl Engine {
    /// An engine with nothing to do, or `None` if `scratch` is shorter than
    /// [`Config::scratch_bytes`].
    ///
    /// # Safety
    ///
    /// `scratch` must be the engine's alone until it is polled no more and the transport's links
    /// are quiesced.
    pub unsafe fn new(config: Config, scratch: View) -> Option<Self> {
        let collective_bytes = config.collective_scratch_bytes(config.geometry) as u64;
        let transfer_bytes = config.transfer_scratch_bytes() as u64;
        let parts = [
            scratch.part(0, collective_bytes)?,
            scratch.part(collective_bytes, transfer_bytes)?,
            scratch.part(collective_bytes + transfer_bytes, transfer_bytes)?,
        ];
        // SAFETY: the caller's promise covers each part.
        Some(Self::with_scratch(config, parts.map(|part| unsafe { Scratch::own(part) })))
    }

    /// Checks a command and gives it its number. Nothing is sent before the next poll.
    ///
    /// # Safety
    ///
    /// The memory that `command` names must stay valid, and be left alone, until `token` comes back
    /// from [`Engine::completed`]. After a fault that lasts until the transport's links are
    /// quiesced. The engine must be given the same transport every time.
    #[inline]
    pub unsafe fn submit(
        &mut self,
        token: Token,
        command: &Command,
        transport: &mut impl Transport,
    ) -> Result<(), Refusal> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self.submit_cached(token, command, transport) {
                true => Ok(()),
                false => self.submit_uncached(token, command, transport),
            }
        }
    }

    /// Starts a command on the eager path, if it has a cached plan and can start at once. Otherwise
    /// it does nothing and returns false.
    ///
    /// # Safety
    ///
    /// As for [`Engine::submit`].
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn submit_cached(
        &mut self,
        token: Token,
        command: &Command,
        transport: &mut impl Transport,
    ) -> bool {
        let Some(plan) = self.cached_plan(command) else { return false };
        // SAFETY: the caller's promise is the same. Only local commands have cached plans.
        let is_mapped = unsafe { self.run.buffers.refill(token, command, transport) };
        if is_mapped {
            self.start_eager(plan);
        }
        is_mapped
    }

    /// The rest of [`Engine::submit`], kept out of the way of small calls.
    #[inline(never)]
    unsafe fn submit_uncached(
        &mut self,
        token: Token,
        command: &Command,
        transport: &mut impl Transport,
    ) -> Result<(), Refusal> {
        let has_data = command.location == Location::Local;
        // SAFETY: the caller's promise is the same.
        self.enqueue(command, unsafe { CallBuffers::new(token, command, has_data, transport) })
    }

    /// Says whether [`Engine::submit`] would refuse a command, without running it.
    ///
    /// # Safety
    ///
    /// The memory that `command` names must be valid.
    #[doc(hidden)]
    pub unsafe fn check(
        &self,
        command: &Command,
        transport: &mut impl Transport,
    ) -> Result<CheckedCommand, Refusal> {
        let has_data = command.location == Location::Local;
        // SAFETY: the buffers are dropped at once, and no link sees them.
        let buffers = unsafe { CallBuffers::new(0, command, has_data, transport) };
        CheckedCommand::new(command, &buffers, &self.config)
    }
}
