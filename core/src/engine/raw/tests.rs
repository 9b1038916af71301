//! Each test frees or reuses memory as soon as these types allow it, over a link that touches
//! memory as late as it may. A type that lets go too early is then a use after free, which Miri
//! reports, and every buffer is an allocation of its own, so the same goes for a stray access.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use bytemuck::Zeroable;

use super::*;
use crate::Rank;
use crate::call::{Call, Collective};
use crate::engine::{Channel, Command, Direction, HostPiece, ScratchUse, Transport};
use crate::link::{
    Access, Incoming, Link, LinkError, Outgoing, RemoteKey, Route, Sent, Started, Ticket,
};
use crate::memory::{RegionId, Span, View};
use crate::reduce::{DataType, Kernel, ReduceOp};
use crate::wire::Header;

const TOKEN: u64 = 7;

fn allocate(bytes: &[u8]) -> View {
    View::private(Box::into_raw(Box::<[u8]>::from(bytes)).cast(), bytes.len())
}

fn free(view: View) -> Vec<u8> {
    // SAFETY: the view came from `allocate`, and each test frees it once.
    unsafe { Box::from_raw(core::ptr::slice_from_raw_parts_mut(view.address, view.len())) }.into()
}

/// A transport, and its link to every peer.
#[derive(Default)]
struct Late {
    incoming: VecDeque<View>,
    /// The memory of each operation, which is read only by [`Late::work`].
    started: Vec<View>,
    done: usize,
    read: Vec<u8>,
    exposed: Option<View>,
    mapped: Option<View>,
    returned: usize,
}

impl Late {
    fn work(&mut self) {
        let view = self.started[self.done];
        // SAFETY: the operation is not done yet.
        self.read.extend(unsafe { core::slice::from_raw_parts(view.address, view.len()) });
        self.done += 1;
    }

    fn start(&mut self, view: View) -> Ticket {
        self.started.push(view);
        Ticket(self.started.len() as u64)
    }

    fn link(&mut self) -> PeerLink<'_, Self> {
        PeerLink::new(self, 1, Channel::Collective)
    }

    fn send(&mut self, payload: Slice, route: Route) -> Operation {
        match self.link().send(&Header::default(), payload, route) {
            Ok(Posting::Started(operation)) => operation,
            _ => panic!("the link reads every payload late"),
        }
    }

    /// A call from `input` to `output`, which the test frees once it has the token.
    fn call(&mut self, input: View, output: View) -> CallBuffers<2> {
        let command = Command::new(
            Call::new(Collective::Allreduce, DataType::U8, 0),
            input.span,
            output.span,
        );
        // SAFETY: as above.
        unsafe { CallBuffers::new(TOKEN, &command, true, self) }
    }
}

// SAFETY: a payload is freed only as it is released.
unsafe impl Link for Late {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        let ticket = self.start(frame.payload);
        Ok(if matches!(frame.route, Route::ZeroCopy) {
            Sent::ZeroCopy(ticket)
        } else {
            Sent::Reading(ticket)
        })
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool, LinkError> {
        Ok(ticket.0 <= self.done as u64)
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        let header = Header::default();
        let frame = |view: &View| Incoming { header, len: view.len(), payload: Some(view.address) };
        Ok(self.incoming.front().map(frame))
    }

    fn release(&mut self) -> Result<(), LinkError> {
        free(self.incoming.pop_front().unwrap());
        Ok(())
    }

    unsafe fn expose(&mut self, window: View, _: Access) -> Result<Option<RemoteKey>, LinkError> {
        self.exposed = Some(window);
        Ok(Some(RemoteKey::zeroed()))
    }

    fn revoke(&mut self, _: &RemoteKey) {
        let window = self.exposed.take().unwrap();
        // SAFETY: the window is valid until this returns.
        unsafe { window.address.write_bytes(9, window.len()) };
    }

    fn map(&mut self, _: &RemoteKey) -> Result<Option<View>, LinkError> {
        Ok(self.mapped)
    }
}

// SAFETY: it gives no addresses, and each block is a new allocation.
unsafe impl Transport for Late {
    type Link = Self;

    fn link(&mut self, _: Rank, _: Channel) -> Option<&mut Self> {
        Some(self)
    }

    fn address(&mut self, _: Span) -> Option<*mut u8> {
        None
    }

    fn borrow_scratch(&mut self, _: ScratchUse, bytes: usize) -> Result<Option<View>, Fault> {
        Ok(Some(allocate(&vec![5; bytes])))
    }

    fn return_scratch(&mut self, _: ScratchUse, block: View) {
        self.returned += free(block).len();
    }

    unsafe fn stage(&mut self, _: Direction, host: HostPiece, scratch: View) -> Started {
        assert_eq!(host, HostPiece { token: TOKEN, is_output: true, offset: 3 });
        Ok(Some(self.start(scratch)))
    }

    fn is_staged(&mut self, _: Direction, ticket: Ticket) -> Result<bool, LinkError> {
        self.is_done(ticket)
    }
}

#[test]
fn only_the_output_is_written_and_only_within_its_bounds() {
    let (input, output) = (allocate(&[1, 2, 3, 4]), allocate(&[0; 4]));
    let mut call = Late::default().call(input, output);
    let copy = |to, offset, len| {
        call.slice(to, offset, len)?.bytes_mut()?.copy_from(call.slice(INPUT, 0, 2)?.bytes())
    };
    assert_eq!(copy(OUTPUT, 2, 2), Ok(()));
    for (to, offset, len) in [(OUTPUT, 3, 2), (OUTPUT, u64::MAX, 2), (OUTPUT, 3, 1), (INPUT, 2, 2)]
    {
        assert_eq!(copy(to, offset, len), Err(OutOfBounds));
    }
    assert_eq!(call.finish(), Ok(TOKEN));
    assert_eq!([free(input), free(output)], [[1, 2, 3, 4], [0, 0, 1, 2]]);
    assert_eq!(call.slice(OUTPUT, 0, 1).map(|it| it.bytes().read::<u8>()), Err(OutOfBounds));
}

#[test]
fn one_buffer_of_a_call_keeps_its_access() {
    let data = allocate(&[0]);
    for (index, is_writable) in [(INPUT, false), (OUTPUT, true)] {
        let only = Late::default().call(data, data).only(index);
        assert_eq!(only.whole(0).unwrap().bytes_mut().is_ok(), is_writable);
    }
    free(data);
}

#[test]
fn a_buffer_that_is_elsewhere_has_only_a_length() {
    let call = Call::new(Collective::Allreduce, DataType::U8, 8);
    for (region, has_data) in [(RegionId::PRIVATE, false), (RegionId(1), true)] {
        let command = Command::in_place(call, Span { region, offset: 64, len: 8 });
        // SAFETY: neither span leads to memory.
        let buffers = unsafe { CallBuffers::<2>::new(0, &command, has_data, &mut Late::default()) };
        assert_eq!((buffers.len(OUTPUT), buffers.is_mapped(OUTPUT)), (8, false));
        assert_eq!(buffers.whole(OUTPUT).map(|it| it.bytes().read::<u64>()), Err(OutOfBounds));
    }
}

#[test]
fn a_refill_that_cannot_reach_one_buffer_keeps_neither() {
    let (late, input) = (&mut Late::default(), allocate(&[1, 2]));
    let call = Call::new(Collective::Allreduce, DataType::U8, 2);
    let elsewhere = Span { region: RegionId(5), offset: 0, len: 2 };
    let mut buffers = CallBuffers::<4>::default();
    // SAFETY: the input is freed only once a refill has failed.
    unsafe {
        assert!(buffers.refill(TOKEN, &Command::in_place(call, input.span), late));
        assert_eq!(buffers.whole(OUTPUT).unwrap().bytes().read(), Some([1u8, 2]));
        assert!(!buffers.refill(TOKEN, &Command::new(call, input.span, elsewhere), late));
    }
    free(input);
    assert!([INPUT, OUTPUT].iter().all(|&side| buffers.slice(side, 0, 1).is_err()));
}

#[test]
fn a_call_outlasts_its_sends() {
    let (late, input) = (&mut Late::default(), allocate(&[1, 2]));
    let (mut call, mut other) = (late.call(input, View::EMPTY), late.call(input, View::EMPTY));
    let mut earlier = late.send(other.whole(INPUT).unwrap(), Route::Slot);
    let mut send = late.send(call.whole(INPUT).unwrap(), Route::Slot);
    late.work();
    earlier.poll(late).unwrap().unwrap().remove([call.pins(), other.pins()]);
    assert!(earlier.poll(late).unwrap().is_none() && send.poll(late).unwrap().is_none());
    assert_eq!((other.finish(), call.finish()), (Ok(TOKEN), Err(OutOfBounds)));
    late.work();
    send.poll(late).unwrap().unwrap().remove([call.pins()]);
    assert_eq!(call.finish(), Ok(TOKEN));
    free(input);
    assert_eq!(late.read, [1, 2, 1, 2]);
}

#[test]
fn merged_zero_copy_sends_end_with_the_later() {
    let (late, input) = (&mut Late::default(), allocate(&[1]));
    let (mut call, other) = (late.call(input, View::EMPTY), late.call(input, View::EMPTY));
    let [first, mut second] =
        [(); 2].map(|()| late.send(call.whole(INPUT).unwrap(), Route::ZeroCopy));
    second.merge(first).unwrap().remove([call.pins()]);
    for route in [Route::Slot, Route::ZeroCopy] {
        assert!(second.merge(late.send(other.whole(INPUT).unwrap(), route)).is_err());
    }
    late.work();
    assert!(second.poll(late).unwrap().is_none() && call.finish().is_err());
    late.work();
    second.poll(late).unwrap().unwrap().remove([call.pins()]);
    assert_eq!(call.finish(), Ok(TOKEN));
    free(input);
}

#[test]
fn a_call_outlasts_its_windows() {
    let (late, data) = (&mut Late::default(), allocate(&[0; 3]));
    let mut call = late.call(data, data);
    assert!(late.link().expose(call.whole(INPUT).unwrap(), Access::Write).is_err());
    let window = late.link().expose(call.slice(OUTPUT, 1, 2).unwrap(), Access::Write).unwrap();
    assert_eq!(call.finish(), Err(OutOfBounds));
    window.unwrap().revoke(late).unwrap().remove([call.pins()]);
    assert_eq!(call.finish(), Ok(TOKEN));
    assert_eq!(free(data), [0, 9, 9]);
}

#[test]
fn scratch_outlasts_its_stores() {
    let (late, mut scratch) = (&mut Late::default(), Scratch::borrowing(ScratchUse::Receives));
    let call = late.call(View::EMPTY, View::EMPTY);
    assert_eq!(scratch.reserve(4, late), Ok(true));
    let piece = scratch.slice(2, 2).unwrap();
    let store = Operation::stage(Direction::Store, &call, (true, 3), piece, late);
    scratch.give_back(late);
    late.work();
    assert_eq!((&late.read[..], late.returned), (&[5, 5][..], 0));
    store.unwrap().unwrap().poll(late).unwrap().unwrap().remove([scratch.pins()]);
    scratch.give_back(late);
    assert_eq!(late.returned, 4);
    assert_eq!(scratch.slice(0, 1).map(|it| it.bytes().read::<u8>()), Err(OutOfBounds));
}

#[test]
fn a_payload_is_copied_out_at_its_own_length() {
    let late = &mut Late { incoming: [allocate(&[1, 2, 3, 4])].into(), ..Late::default() };
    let (mut link, mut copy) = (late.link(), vec![0]);
    let frame = link.peek().unwrap().unwrap();
    assert_eq!((frame.read::<u64>(), frame.read::<u16>()), (None, None));
    assert_eq!(frame.read(), Some(u32::from_ne_bytes([1, 2, 3, 4])));
    frame.payload.unwrap().append_to(&mut copy);
    link.release().unwrap();
    assert_eq!(copy, [0, 1, 2, 3, 4]);
}

#[test]
fn a_reduction_reads_a_frame_and_writes_a_window() {
    // The lengths of a pair, of pieces, and of tiles with pieces after them.
    for len in [2, 21, 300] {
        let (data, window) = (allocate(&vec![1; len]), allocate(&vec![0; len + 1]));
        let late = &mut Late { mapped: Some(window), ..Late::default() };
        late.incoming.push_back(allocate(&vec![2; len]));
        let (call, room) = (late.call(data, data), &mut Addresses::default());
        let (local, key) = (call.whole(OUTPUT).unwrap(), RemoteKey::zeroed());
        let kernel = Kernel::new(DataType::U8, ReduceOp::Sum).unwrap();

        let mut peeks = Peeks::new(late);
        let sources = [local.bytes(), peeks.frame(1).unwrap().unwrap().payload.unwrap()];
        let short = call.slice(OUTPUT, 1, len as u64 - 1).unwrap();
        assert!(reduce_pair(&kernel, sources, short.bytes_mut().unwrap()).is_err());
        assert!(
            reduce_pair(&kernel, [sources[0], short.bytes()], local.bytes_mut().unwrap()).is_err()
        );
        reduce_pair(&kernel, sources, local.bytes_mut().unwrap()).unwrap();

        let mut reduction = Reduction::new(room, kernel, len, &[], Some(1));
        sources.into_iter().for_each(|source| reduction.add_source(source).unwrap());
        reduction.add_target(local.bytes_mut().unwrap()).unwrap();
        assert!(peeks.window(1, &key, 2, len as u64).is_err());
        reduction.add_target(peeks.window(1, &key, 1, len as u64).unwrap().unwrap()).unwrap();
        reduction.run(0, false);
        late.link().release().unwrap();
        assert_eq!([free(data), free(window).split_off(1)], [vec![5; len], vec![5; len]]);
    }
}

#[test]
fn a_partial_average_needs_wide_operands() {
    let (narrow, wide) = (allocate(&[200; 3]), allocate(&[0; 12]));
    let (there, back) = (Late::default().call(narrow, wide), Late::default().call(wide, narrow));
    let (kernel, room) =
        (Kernel::new(DataType::U8, ReduceOp::Avg).unwrap(), &mut Addresses::default());
    let [elements, sums] = [&back, &there].map(|call| call.whole(OUTPUT).unwrap());

    let mut first = Reduction::new(room, kernel, 3, &[], None);
    first.add_source(elements.bytes()).unwrap();
    first.add_source(elements.bytes()).unwrap();
    assert_eq!(first.add_target(elements.bytes_mut().unwrap()), Err(OutOfBounds));
    first.add_target(sums.bytes_mut().unwrap()).unwrap();
    first.run(0, false);

    let mut last = Reduction::new(room, kernel, 3, &[true], Some(4));
    assert_eq!(last.add_source(elements.bytes()), Err(OutOfBounds));
    last.add_source(sums.bytes()).unwrap();
    last.add_target(elements.bytes_mut().unwrap()).unwrap();
    last.run(0, false);
    assert_eq!(free(narrow), [100; 3]);
    free(wide);
}
