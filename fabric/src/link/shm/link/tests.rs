//! What only the inside can set up: counters near their wrap, and a peer that writes nonsense.

use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::Duration;

use outrigger_core::link::Geometry;
use outrigger_core::memory::RegionId;
use outrigger_core::wire::{Header, Le64};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, shutdown, socketpair};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::*;
use crate::link::DrivenLink;
use crate::link::shm::ring::Metadata;
use crate::link::shm::socket::Message;
use crate::memory::mapping::sealed_file;

const SEGMENT: usize = 4096;
const POOL_BYTES: usize = 5 << 20;

fn sealed(len: usize) -> OwnedFd {
    sealed_file("test", len, MemfdFlags::empty()).unwrap()
}

fn pair() -> [ShmLink; 2] {
    let geometry = Geometry::new(SEGMENT as u32, 1).unwrap();
    let file = sealed(Arena::file_bytes(geometry.window()));
    let (a, b) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    [(a, true), (b, false)].map(|(socket, leads)| {
        let spec =
            LinkSpec { geometry, leads, settings: Default::default(), context: Default::default() };
        let arena = Arena::map(file.as_fd(), geometry.window(), leads).unwrap();
        let remote = PeerFile::map(sealed(POOL_BYTES).as_fd(), POOL_BYTES).unwrap();
        ShmLink::new(&spec, arena, remote, Socket::new(socket, None)).unwrap()
    })
}

fn send(link: &mut ShmLink, number: u64) -> Result<Sent> {
    let header = Header { value: Le64::new(number), ..Header::default() };
    // SAFETY: there is no payload.
    unsafe { link.send(Outgoing::whole(&header, View::EMPTY)) }
}

fn zero_copy(offset: u64, len: usize) -> Metadata {
    Frame { header: Header::default(), len, body: Body::ZeroCopy { region: RegionId(1), offset } }
        .emit()
}

#[track_caller]
fn assert_refused(mut link: ShmLink, words: &str) {
    let error = link.peek().unwrap_err();
    assert!(matches!(error, LinkError::Protocol(what) if what.contains(words)), "{error}");
    assert_eq!((link.failure(), send(&mut link, 0)), (Some(error), Err(error)));
}

#[test]
fn stamps_wrap() {
    let [mut a, mut b] = pair();
    [&mut a, &mut b].into_iter().for_each(|link| link.rings.skip((1 << 32) - 6));
    for number in 0..12 {
        assert!(b.peek().unwrap().is_none());
        assert_eq!(send(&mut a, number), Ok(Sent::Copied));
        assert_eq!(b.peek().unwrap().unwrap().header.value.get(), number);
        b.release().unwrap();
    }
}

#[test]
fn a_malformed_head_is_refused() {
    for (tag, words) in [
        (MAX_PAYLOAD_BYTES as u32 + 1, "longer than a segment"),
        (CELL_PAYLOAD_BYTES as u32 + 1, "longer than its cell"),
        (6 << 24, "no known kind"),
    ] {
        let [mut a, b] = pair();
        a.rings.publish(Metadata { tag, words: [0; 6] });
        assert_refused(b, words);
    }
}

#[test]
fn a_slot_must_lie_in_the_peers_pool() {
    let slot =
        |offset| Frame { header: Header::default(), len: SEGMENT, body: Body::Slot { offset } };
    let last = (POOL_BYTES - SEGMENT) as u64;
    for offset in [last + 1, u64::MAX] {
        let [mut a, mut b] = pair();
        a.rings.publish(slot(last).emit());
        let payload = b.peek().unwrap().unwrap().payload.unwrap();
        // SAFETY: the frame is not released.
        assert_eq!(unsafe { payload.add(SEGMENT - 1).read_volatile() }, 0);
        b.release().unwrap();
        a.rings.publish(slot(offset).emit());
        assert_refused(b, "outside its pool");
    }
}

#[test]
fn an_exchanged_slot_must_be_one_that_its_sender_can_have() {
    for (offset, is_senders, words) in [
        ((POOL_BYTES - SEGMENT) as u64, true, "outside its pool"),
        (u64::MAX, true, "outside its pool"),
        (0, false, "it was not given"),
    ] {
        let [mut a, b] = pair();
        let body = Body::Exchanged { offset, is_senders, skip: 0 };
        a.rings.publish(Frame { header: Header::default(), len: SEGMENT, body }.emit());
        assert_refused(b, words);
    }
}

#[test]
fn credit_for_an_unsent_frame_is_refused() {
    let [mut a, b] = pair();
    a.rings.release();
    send(&mut a, 0).unwrap();
    assert_refused(b, "never sent");
}

#[test]
fn a_zero_copy_payload_must_lie_in_a_shared_region() {
    for (region, offset) in [(2, 0), (1, 1), (1, u64::MAX)] {
        let [mut a, b] = pair();
        assert!(a.socket.send(Message::Region(RegionId(region), sealed(SEGMENT).as_fd())));
        a.rings.publish(zero_copy(offset, SEGMENT));
        assert_refused(b, "outside its shared regions");
    }
}

#[test]
fn a_region_must_be_sealed_and_of_a_possible_size() {
    let unsealed = memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, SEGMENT as u64).unwrap();
    let ordinary = tempfile::tempfile().unwrap();
    ordinary.set_len(SEGMENT as u64).unwrap();
    for file in [unsealed, ordinary.into(), sealed(0), sealed(1 << 50)] {
        let [mut a, b] = pair();
        assert!(a.socket.send(Message::Region(RegionId(1), file.as_fd())));
        a.rings.publish(zero_copy(0, 1));
        assert_refused(b, "not sealed");
    }
}

#[test]
fn a_payload_stays_mapped_when_its_region_is_retired_too_soon() {
    let [mut a, mut b] = pair();
    assert!(a.socket.send(Message::Region(RegionId(1), sealed(SEGMENT).as_fd())));
    a.rings.publish(zero_copy(0, SEGMENT));
    let payload = b.peek().unwrap().unwrap().payload.unwrap();
    assert!(a.socket.send(Message::Retired(RegionId(1))));
    b.poll_readable();
    b.sweep();
    assert!(b.imports.view(Span { region: RegionId(1), offset: 0, len: 0 }).is_err());
    // SAFETY: the frame is not released.
    assert_eq!(unsafe { payload.read_volatile() }, 0);
}

#[test]
fn a_peer_cannot_fill_the_address_space_of_an_end_that_never_sweeps() {
    let ([a, mut b], file) = (pair(), sealed(SEGMENT));
    let mut share_and_free = || {
        assert!(a.socket.send(Message::Region(RegionId(1), file.as_fd())));
        assert!(a.socket.send(Message::Retired(RegionId(1))));
        b.read_messages()
    };
    (0..4096).for_each(|_| share_and_free().unwrap());
    assert!(matches!(share_and_free(), Err(LinkError::Protocol(_))));
}

/// Two attached ends, and a key by which the second may write `window`.
fn attached(window: View) -> ([ShmLink; 2], RemoteKey) {
    let mut ends = pair();
    ends.iter_mut().for_each(ShmLink::expose_ordinary_memory);
    // SAFETY: each test keeps its window for as long as the links.
    let key = unsafe { ends[0].expose(window, Access::Write) }.unwrap().unwrap();
    (ends, key)
}

fn view(bytes: &mut [u8]) -> View {
    View::private(bytes.as_mut_ptr(), bytes.len())
}

#[test]
fn an_attached_peer_copies_ordinary_memory_within_its_window() {
    let (mut memory, mut piece) = (vec![1; 3 * SEGMENT], vec![2; SEGMENT]);
    let ([mut host, mut daemon], key) = attached(view(&mut memory));
    // The second offset makes the copy go through the bounce buffer.
    let ahead = piece.as_ptr().addr().wrapping_sub(memory.as_ptr().addr()) % SEGMENT + 16;
    // SAFETY: `piece` outlives the calls, which are over when they return.
    unsafe {
        for offset in [0, ahead] {
            memory.fill(1);
            let ticket = daemon.write(&key, offset as u64, view(&mut piece)).unwrap().unwrap();
            assert_eq!(daemon.is_done(ticket), Ok(true));
            let is_written = |at| (offset..offset + SEGMENT).contains(&at);
            assert!((0..memory.len()).all(|at| memory[at] == 1 + u8::from(is_written(at))));
        }
        daemon.read(&key, 0, view(&mut piece)).unwrap().unwrap();
        assert_eq!(piece, memory[..SEGMENT]);

        assert!(host.retract(&key));
        assert_eq!(daemon.read(&key, 0, view(&mut piece)), Err(LinkError::Withdrawn));
        assert_eq!(daemon.write(&key, 0, view(&mut piece)), Err(LinkError::Withdrawn));
        let beyond = 2 * SEGMENT as u64 + 1;
        let key = host.expose(view(&mut memory), Access::Write).unwrap().unwrap();
        assert!(matches!(
            daemon.write(&key, beyond, view(&mut piece)),
            Err(LinkError::Protocol(_))
        ));
    }
}

#[test]
fn a_writer_that_halts_after_its_check_writes_nothing_once_the_key_is_retracted() {
    for closes_link in [false, true] {
        let mut memory = vec![1; SEGMENT];
        let ([mut host, mut daemon], key) = attached(view(&mut memory));
        let (address, meet) = (memory.as_mut_ptr().addr(), &std::sync::Barrier::new(2));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let ShmLink { attachment, remote_keys, socket, .. } = &mut daemon;
                let (attachment, socket) = (attachment.as_mut().unwrap(), socket.socket.as_fd());
                let check = || remote_keys.resolve(&key).map(|_| _ = [meet.wait(), meet.wait()]);
                // SAFETY: the source outlives the call.
                unsafe { attachment.write(address, view(&mut [2; 64]), socket, check) }
            });
            meet.wait();
            assert!(if closes_link { host.quiesce() } else { host.retract(&key) });
            meet.wait();
            assert!(writer.join().unwrap().is_err());
        });
        assert_eq!(memory, [1; SEGMENT]);
    }
}

/// The writer's pidfd is a child's, so this process stands for the next to have the host's id.
#[test]
fn a_writer_that_halts_after_its_check_writes_nothing_once_its_host_is_gone() {
    for dies in [true, false] {
        let mut memory = vec![1; SEGMENT];
        let ([host, mut daemon], _) = attached(view(&mut memory));
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let (attachment, socket) = (daemon.attachment.as_mut().unwrap(), &daemon.socket.socket);
        attachment.process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        let input = std::cell::Cell::new(child.stdin.take());
        let halt = || {
            match dies {
                true => drop(input.take()),
                // As an `exec` does.
                false => shutdown(&host.socket.socket, Shutdown::Both).unwrap(),
            }
            std::thread::sleep(Duration::from_secs(1));
            Ok(())
        };
        let address = memory.as_mut_ptr().addr();
        // SAFETY: the source outlives the call.
        let written =
            unsafe { attachment.write(address, view(&mut [2; 64]), socket.as_fd(), halt) };
        drop(input);
        child.wait().unwrap();
        assert_eq!((written, memory[0]), (Err(LinkError::Closed), 1));
    }
}
