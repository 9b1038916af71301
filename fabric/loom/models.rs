//! Runs the shared-memory link's own `ring.rs` and `doorbell.rs` through the interleavings and
//! reorderings that the memory model allows. Loom fails a model on a data race, and on a sleep that
//! nothing ends.

#[allow(dead_code, reason = "the models leave out the hints for waiters")]
#[path = "../src/link/shm/doorbell.rs"]
mod doorbell;
#[allow(dead_code, reason = "the models leave out what only moves counters")]
#[path = "../src/link/shm/ring.rs"]
mod ring;

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use doorbell::{Doorbell, SleepOn};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::thread::{self, Thread};
use ring::{Control, Half, Head, Metadata, Notify, Rings, ZeroCopy};

#[derive(Default)]
#[repr(C)]
struct Cell {
    head: Head,
    payload: UnsafeCell<u64>,
}

#[derive(Default)]
struct Memory {
    control: Control,
    cells: Vec<Cell>,
}

/// One end of a link. Parking its thread stands for a sleep on the socket, or a futex wait on its word.
struct End {
    rings: Rings,
    notify: Notify,
    peer: Option<Thread>,
    _memory: Rc<[Memory; 2]>,
}

impl End {
    fn try_send(&mut self, value: u64) -> Option<()> {
        let cell = self.rings.vacant().unwrap()?.cast::<Cell>();
        // SAFETY: the cell is in the model's memory, and loom checks the access for races.
        unsafe { (*cell).payload.with_mut(|payload| *payload = value) };
        self.rings.publish(metadata(value));
        Some(())
    }

    fn try_receive(&mut self) -> Option<u64> {
        let (front, cell) = self.rings.front().unwrap()?;
        // SAFETY: as above.
        let value = unsafe { (*cell.cast::<Cell>()).payload.with(|payload| *payload) };
        assert_eq!(front, metadata(value));
        self.rings.release();
        Some(value)
    }

    fn flush(&mut self) {
        if let Some(notify) = self.rings.peer_to_notify() {
            assert_ne!(notify, self.notify, "the two ends sleep in different ways");
            self.peer.as_ref().unwrap().unpark();
        }
    }

    /// The worker's loop: look, arm, look again, sleep.
    fn wait<T>(&mut self, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            let found = look(self).or_else(|| {
                let (word, armed) = self.rings.arm(self.notify);
                let word = std::ptr::from_ref(word);
                let found = look(self);
                // SAFETY: the word is in the model's memory.
                let is_cut_short =
                    || self.notify == Notify::Futex && unsafe { &*word }.load(Relaxed) != armed;
                if found.is_none() && !is_cut_short() {
                    thread::park();
                }
                self.rings.disarm();
                found
            });
            if let Some(found) = found {
                self.flush();
                return found;
            }
        }
    }
}

fn metadata(value: u64) -> Metadata {
    Metadata { tag: value as u32, words: [value; 6] }
}

fn ends(depth: usize) -> [End; 2] {
    let cells = || (0..depth).map(|_| Cell::default()).collect();
    let memory = Rc::new([(); 2].map(|()| Memory { cells: cells(), ..Memory::default() }));
    [0, 1].map(|side| {
        let [ours, theirs] = [&memory[side], &memory[1 - side]].map(|half| Half {
            control: &half.control,
            cells: half.cells.as_ptr().cast_mut().cast(),
        });
        // SAFETY: the halves are zeroed, and the end keeps them alive.
        let rings = unsafe { Rings::new(ours, theirs, size_of::<Cell>(), depth) };
        End {
            rings,
            notify: [Notify::Mark(0), Notify::Futex][side],
            peer: None,
            _memory: memory.clone(),
        }
    })
}

/// Runs the two ends of a link of this depth. Both get the same word for a zero-copy payload.
fn model(depth: usize, first: fn(&mut End, &AtomicU64), second: fn(&mut End, &AtomicU64)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        let [mut a, mut b] = ends(depth);
        let payload = Rc::new(AtomicU64::new(1));
        let theirs = payload.clone();
        b.peer = Some(thread::current());
        let other = thread::spawn(move || second(&mut b, &theirs));
        a.peer = Some(other.thread().clone());
        first(&mut a, &payload);
        other.join().unwrap();
    });
}

#[test]
fn frames_arrive_whole_and_in_order_as_cells_are_reused() {
    model(
        2,
        |a, _| (1..=3).for_each(|value| a.wait(|a| a.try_send(value))),
        |b, _| (1..=3).for_each(|value| assert_eq!(b.wait(End::try_receive), value)),
    );
}

#[test]
fn credit_that_rides_on_a_reply_frees_the_cell() {
    model(
        1,
        |a, _| {
            a.wait(|a| a.try_send(1));
            assert_eq!(a.wait(End::try_receive), 2);
            assert!(a.try_send(3).is_some());
        },
        |b, _| {
            assert_eq!(b.wait(End::try_receive), 1);
            b.wait(|b| b.try_send(2));
        },
    );
}

#[test]
fn a_frame_sent_before_a_close_is_seen_and_the_close_wakes() {
    model(
        1,
        |a, _| {
            a.try_send(1).unwrap();
            a.rings.close();
            a.flush();
        },
        |b, _| {
            let mut next = || {
                b.wait(|b| {
                    let closed = b.rings.is_peer_closed();
                    b.try_receive().map(Some).or(closed.then_some(None))
                })
            };
            assert_eq!([next(), next()], [Some(1), None]);
        },
    );
}

/// Reads a zero-copy payload as the link does. Returns it if it was still valid.
fn read_zero_copy(end: &mut End, payload: &AtomicU64) -> Option<u64> {
    end.wait(|end| end.rings.front().unwrap().map(drop));
    let value = payload.load(Relaxed);
    let state = end.rings.zero_copy_state();
    if state != ZeroCopy::Closed {
        end.rings.release();
        end.flush();
    }
    (state == ZeroCopy::Valid).then_some(value)
}

#[test]
fn a_sender_that_waits_for_the_release_spoils_nothing() {
    model(
        2,
        |a, payload| {
            a.rings.mark_zero_copy();
            a.wait(|a| a.try_send(1));
            a.wait(|a| a.rings.are_zero_copies_released().unwrap().then_some(()));
            a.rings.close();
            payload.store(2, Relaxed);
        },
        |b, payload| assert_eq!(read_zero_copy(b, payload), Some(1)),
    );
}

#[test]
fn a_sender_that_gives_up_is_found_out() {
    model(
        1,
        |a, payload| {
            a.wait(|a| a.try_send(1));
            a.rings.close();
            payload.store(2, Relaxed);
        },
        |b, payload| assert_ne!(read_zero_copy(b, payload), Some(2)),
    );
}

#[test]
fn a_withdrawn_payload_is_found_out_and_its_cell_serves_again() {
    model(
        1,
        |a, payload| {
            let count = a.rings.mark_zero_copy();
            a.wait(|a| a.try_send(1));
            a.rings.withdraw(count);
            payload.store(2, Relaxed);
            a.wait(|a| a.try_send(3));
        },
        |b, payload| {
            assert_ne!(read_zero_copy(b, payload), Some(2));
            assert_eq!(read_zero_copy(b, payload), Some(2));
        },
    );
}

/// A worker with a link to each of `peers`, which send `frames` each. It looks at a link only after
/// its mark, or just after arming it.
fn model_doorbell(peers: u32, frames: u64) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        let doorbell = Rc::new(Doorbell::default());
        let start = |_| {
            let ([ours, mut theirs], doorbell, worker) =
                (ends(2), doorbell.clone(), thread::current());
            // It is not joined, since loom would take a late unpark for the end of the join.
            thread::spawn(move || {
                for value in 0..frames {
                    theirs.try_send(value).unwrap();
                    if let Some(Notify::Mark(mark)) = theirs.rings.peer_to_notify() {
                        doorbell.ring(mark, |_| worker.unpark());
                    }
                }
            });
            ours
        };
        let mut links = Vec::from_iter((0..peers).map(start));
        let (mut active, mut left) = (Vec::from_iter(0..peers), u64::from(peers) * frames);
        for serial in 1.. {
            let armed = doorbell.arm(SleepOn::Futex, serial);
            doorbell.take_marks(peers, |mark| active.push(mark));
            for mark in active.drain(..) {
                let link = &mut links[mark as usize];
                link.rings.arm(Notify::Mark(mark));
                left -= std::iter::from_fn(|| link.try_receive()).count() as u64;
            }
            if left == 0 {
                break;
            } else if doorbell.word().load(Relaxed) == armed {
                thread::park();
            }
            doorbell.disarm();
        }
    });
}

#[test]
fn a_link_that_is_armed_again_rings_again() {
    model_doorbell(1, 2);
}

#[test]
fn peers_that_ring_at_once_are_both_seen() {
    model_doorbell(2, 1);
}
