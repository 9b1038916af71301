//! The pool from which a worker's links take slots for the payloads that they copy.
//!
//! A slot is held from the send of its frame until the peer releases it. The pool grows when none is
//! free, and never makes a link wait for another: so each link keeps all its credits, and
//! a stopped peer costs only the slots that it holds. Which slots are free is known only to this
//! process, so no peer can confuse it.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use outrigger_core::copy::{self, LINE_BYTES};
use outrigger_core::link::{Geometry, LinkError};
use outrigger_core::memory::View;
use slab::Slab;

use super::arena::{Arena, NO_MEMORY};
use super::context::{FIRST_BYTES, OwnFile};
use super::exchange;
use crate::link::system_error;
use crate::lock;
use crate::memory::mapping::Mapping;

/// Sizes are powers of two from this to the largest segment, and each has a free list.
const LEAST_BYTES: usize = 512;
const SIZES: usize = (*Geometry::SEGMENT_BYTES.end() as usize / LEAST_BYTES).ilog2() as usize + 1;

/// A larger slot starts at a multiple of this, so that it covers no more pages than it must.
const MOST_ALIGNMENT: usize = 4096;

/// And then so much further, which keeps a copy into a block from `malloc` out of `memcpy`'s
/// [slow case](outrigger_core::copy::is_slow_in_memcpy).
const SKEW_BYTES: usize = 64;

/// A link that has sent many frames up to this size keeps a slot for each of its cells, since the
/// pool's lock and lists would be a large part of such a frame's cost.
const SMALL_BYTES: usize = 4096;
const MANY_FRAMES: u32 = 32;

/// Larger slots are used in turn, as many as make up this. A slot that its reader has only just left is
/// still in that core's nearest cache, and slower to fill than one that is not.
const ROTATED_BYTES: usize = 512 << 10;

/// A link takes this many before it uses them in turn. If its peer sends too, the two have begun to
/// [exchange](super::exchange) slots by then, and would never use the further ones again.
const FRAMES_BEFORE_ROTATION: u32 = 2 * MANY_FRAMES;

/// The most links of a pool that keep slots for their cells. A small allreduce among 256 ranks uses that many.
const MOST_RESERVATIONS: usize = 8;

#[derive(Clone, Copy, Debug)]
struct Slot {
    /// With its provenance exposed.
    address: usize,
    /// In the file, which is how the peer finds it.
    offset: usize,
    /// The index of its size.
    size: usize,
    /// The link that took it last.
    user: usize,
}

/// A link, as the pool knows it.
#[derive(Debug)]
struct User {
    arena: Arc<Arena>,
    /// Its slots and the numbers of their frames, oldest first.
    held: VecDeque<(u64, Slot)>,
    /// How many slots above [`SMALL_BYTES`] it has taken.
    large_frames: u32,
    /// Whether it is in [`SlotPool::holders`].
    is_listed: bool,
    /// The peer of a link that was dropped may still read what was sent.
    is_dropped: bool,
}

impl User {
    /// Frees the slots of the first `released` frames.
    #[inline]
    fn give_back(&mut self, released: u64, free: &mut [Vec<Slot>; SIZES]) {
        while let Some(&(_, slot)) = self.held.front().filter(|(frame, _)| *frame < released) {
            self.held.pop_front();
            free[slot.size].push(slot);
        }
    }
}

#[derive(Debug)]
pub(super) struct SlotPool {
    file: Arc<OwnedFd>,
    first: Arc<Mapping>,
    /// Each maps twice as much of the file as the one before, which stays for the slots cut from it.
    mappings: Vec<Mapping>,
    /// The part of the file from which no slot has been cut.
    unused: Range<usize>,
    free: [Vec<Slot>; SIZES],
    /// How much of the file has been cut into slots of each size.
    cut_bytes: [usize; SIZES],
    /// The greatest ring depth of any user.
    depth: usize,
    users: Slab<User>,
    /// The users that may hold slots.
    holders: Vec<usize>,
    /// How many links keep slots for their cells, and how many a block for each size of exchange.
    reservations: [usize; 1 + exchange::SIZES.len()],
}

impl SlotPool {
    /// A pool in the `unused` part of `file`, of which `first` maps at least [`FIRST_BYTES`].
    pub(super) fn new(file: Arc<OwnedFd>, first: Arc<Mapping>, unused: Range<usize>) -> Self {
        let (free, cut_bytes, depth, users, holders, reservations) = Default::default();
        let mappings = Vec::with_capacity((unused.end / FIRST_BYTES).ilog2() as usize + 1);
        Self { file, first, mappings, unused, free, cut_bytes, depth, users, holders, reservations }
    }

    #[inline]
    fn take(&mut self, user: usize, frames: Range<u64>, len: usize) -> Result<Slot, LinkError> {
        let size = size_for(len);
        self.users[user].give_back(frames.start, &mut self.free);
        if self.free[size].is_empty() {
            self.reclaim();
        }
        let large_frames = &mut self.users[user].large_frames;
        *large_frames = large_frames.saturating_add((len > SMALL_BYTES).into());
        // Under a low `ulimit -f`, the file is kept for the slots that are needed.
        let may_rotate = *large_frames > FRAMES_BEFORE_ROTATION
            && self.cut_bytes[size] < ROTATED_BYTES
            && self.unused.len() > FIRST_BYTES;
        // A slot that this link has used is already in its peer's page tables.
        let free = &mut self.free[size];
        let is_own = |slot: &Slot| slot.user == user;
        let index = match len > SMALL_BYTES {
            true => free.iter().position(is_own),
            false => free.iter().rposition(is_own),
        };
        let slot = match index {
            Some(index) if len > SMALL_BYTES && may_rotate => {
                Some(self.cut(size).unwrap_or_else(|_| self.free[size].remove(index)))
            }
            Some(index) => Some(free.remove(index)),
            None => free.pop(),
        };
        let slot = Slot { user, ..slot.map_or_else(|| self.cut(size), Ok)? };
        self.hold(user, frames.end, slot);
        Ok(slot)
    }

    /// A block of one `kind` for a link to keep, unless too many links have one.
    fn reserve(&mut self, bytes: usize, kind: usize) -> Option<Slot> {
        if self.reservations[kind] >= MOST_RESERVATIONS {
            return None;
        }
        let size = size_for(bytes);
        let block = self.free[size].pop().or_else(|| self.cut(size).ok())?;
        self.reservations[kind] += 1;
        Some(block)
    }

    /// Keeps `slot` until the peer of `user` has released that frame.
    fn hold(&mut self, user: usize, frame: u64, slot: Slot) {
        self.users[user].held.push_back((frame, slot));
        if !std::mem::replace(&mut self.users[user].is_listed, true) {
            self.holders.push(user);
        }
    }

    /// Frees what peers have released, also on links that have sent nothing since.
    fn reclaim(&mut self) {
        self.holders.retain(|&index| {
            let user = &mut self.users[index];
            user.give_back(user.arena.theirs().control.finished(), &mut self.free);
            let holds_some = !user.held.is_empty();
            user.is_listed = holds_some;
            if user.is_dropped && !holds_some {
                self.users.remove(index);
            }
            holds_some
        });
    }

    #[cold]
    fn cut(&mut self, size: usize) -> Result<Slot, LinkError> {
        let bytes = LEAST_BYTES << size;
        let offset = (self.unused.start - SKEW_BYTES).next_multiple_of(bytes.min(MOST_ALIGNMENT))
            + SKEW_BYTES;
        let end = offset + bytes + if bytes > SMALL_BYTES { LINE_BYTES } else { 0 };
        if end > self.unused.end {
            let action = "frames in flight fill the shared memory allowed; raise `ulimit -f`";
            return Err(LinkError::System { action, errno: libc::EFBIG });
        }
        if end > self.mappings.last().unwrap_or(&self.first).len() {
            let wanted = end.next_power_of_two().min(self.unused.end);
            let action = "cannot map more slots; check `ulimit -v` and vm.max_map_count";
            let mapping = Mapping::of_file(self.file.as_fd(), wanted);
            self.mappings.push(mapping.map_err(|error| system_error(action, error))?);
        }
        let mapping = self.mappings.last().unwrap_or(&self.first);
        mapping.populate(offset..end).map_err(|_| NO_MEMORY)?;
        self.unused.start = end;
        self.cut_bytes[size] += bytes;
        Ok(Slot { address: mapping.address().expose_provenance() + offset, offset, size, user: 0 })
    }
}

/// The index of the smallest size that holds `len` bytes.
fn size_for(len: usize) -> usize {
    (len.max(LEAST_BYTES).next_power_of_two() / LEAST_BYTES).ilog2() as usize
}

/// One link's use of its worker's pool.
#[derive(Debug)]
pub(super) struct Slots {
    local: Arc<OwnFile>,
    user: usize,
    depth: usize,
    small_frames: u32,
    /// One slot of the pool, which is cut into a small one for each cell.
    reserved: Option<Slot>,
    /// Counts the frames that have gone in those.
    turn: usize,
    /// For each size of slot that links exchange, how many such frames the peer has sent, and the
    /// block that this end has contributed.
    received: [u32; exchange::SIZES.len()],
    contributed: [Option<Slot>; exchange::SIZES.len()],
}

impl Slots {
    pub(super) fn new(local: &Arc<OwnFile>, arena: Arc<Arena>, depth: usize) -> Self {
        let SlotPool { users, holders, free, depth: largest, .. } = &mut *lock(&local.pool);
        let held = VecDeque::with_capacity(depth);
        let user = users.insert(User {
            arena,
            held,
            large_frames: 0,
            is_listed: false,
            is_dropped: false,
        });
        holders.reserve(users.len());
        // Any send may cut a slot, which must not allocate. No size can have more slots than
        // there can be frames in flight, or than are used in turn.
        *largest = depth.max(*largest);
        let most = (users.len() * *largest).max(ROTATED_BYTES / (2 * SMALL_BYTES));
        for list in free.iter_mut().filter(|list| list.capacity() < most) {
            // `reserve` would copy the unused capacity too, and so make it resident.
            let mut larger = Vec::with_capacity(most.next_power_of_two());
            larger.append(list);
            *list = larger;
        }
        let (small_frames, reserved, turn, received, contributed) = Default::default();
        Self {
            local: local.clone(),
            user,
            depth,
            small_frames,
            reserved,
            turn,
            received,
            contributed,
        }
    }

    /// Counts a frame that came in a slot. An exchange is of use only if the peer sends too.
    #[inline]
    pub(super) fn note_received(&mut self, size: usize) {
        self.received[size] = self.received[size].saturating_add(1);
    }

    /// The address and offset of a block for an exchange, if this link has earned one.
    pub(super) fn contribute(&mut self, size: usize) -> Option<(usize, u64)> {
        if self.received[size] < MANY_FRAMES {
            return None;
        }
        // If there is none, it asks again only after as many more.
        self.received[size] = 0;
        let block = lock(&self.local.pool)
            .reserve(exchange::SLOTS * exchange::slot_bytes(size), 1 + size)?;
        self.contributed[size] = Some(block);
        Some((block.address, block.offset as u64))
    }

    /// Room for `payload`, at most a segment, in the frame that follows those `in_flight`. Returns its
    /// address and its offset in the file.
    #[inline]
    pub(super) fn take(
        &mut self,
        in_flight: Range<u64>,
        payload: View,
    ) -> Result<(*mut u8, u64), LinkError> {
        let len = payload.len();
        let (slot, skipped) = match self.reserved {
            Some(slot) if len <= SMALL_BYTES => {
                self.turn += 1;
                (slot, self.small_offset(self.turn - 1))
            }
            _ if len <= SMALL_BYTES => (self.take_from_pool(in_flight, len)?, 0),
            _ => (self.take_from_pool(in_flight, len)?, exchange::skip(payload).into()),
        };
        let address = std::ptr::with_exposed_provenance_mut(slot.address + skipped);
        Ok((address, (slot.offset + skipped) as u64))
    }

    /// Asks for the first `len` bytes of the small slot whose turn is next. Its reader still has those
    /// lines, and this takes their transfer out of the next call.
    #[inline]
    pub(super) fn claim_next(&self, len: usize) {
        if let Some(slot) = self.reserved.filter(|_| len <= SMALL_BYTES) {
            let next = slot.address + self.small_offset(self.turn);
            copy::claim_all(std::ptr::without_provenance(next), len);
        }
    }

    /// No more frames are in flight than there are cells, so a slot is free when its turn comes again.
    #[inline]
    fn small_offset(&self, turn: usize) -> usize {
        (turn & (self.depth - 1)) * SMALL_BYTES
    }

    fn take_from_pool(&mut self, in_flight: Range<u64>, len: usize) -> Result<Slot, LinkError> {
        let pool = &mut *lock(&self.local.pool);
        self.small_frames = self.small_frames.saturating_add((len <= SMALL_BYTES).into());
        if self.small_frames >= MANY_FRAMES && self.reserved.is_none() {
            self.reserved = pool.reserve(self.depth * SMALL_BYTES, 0);
        }
        pool.take(self.user, in_flight, len)
    }

    /// Ends the link's use. Its slots come back as the peer releases them, or now if that is gone.
    pub(super) fn close(&self, sent: u64, is_peer_gone: bool) {
        let pool = &mut *lock(&self.local.pool);
        if let Some(slot) = self.reserved {
            pool.reservations[0] -= 1;
            pool.hold(self.user, sent.saturating_sub(1), slot);
        }
        for (size, block) in self.contributed.iter().enumerate() {
            // The peer may write these until it has closed.
            if let &Some(block) = block {
                pool.reservations[1 + size] -= 1;
                pool.hold(self.user, u64::MAX - 1, block);
            }
        }
        let user = &mut pool.users[self.user];
        user.is_dropped = true;
        if is_peer_gone {
            user.give_back(u64::MAX, &mut pool.free);
        }
        if !user.is_listed {
            pool.users.remove(self.user);
        }
        pool.reclaim();
    }
}
