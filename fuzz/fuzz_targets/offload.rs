//! A DPU's worker whose host and peers say anything, and a host whose DPU does.

#![no_main]

use std::task::Poll;

use outrigger_core::engine::{Engine, Location, ScratchUse};
use outrigger_core::memory::View;
use outrigger_core::offload::{Client, Priority, Proxy, Staging};
use outrigger_fuzz::{Choices, Peers, settles};

struct Pool<'a> {
    choices: Choices<'a>,
    memory: View,
    is_reserved: bool,
}

// SAFETY: it has one proxy, and one block at a time.
unsafe impl Staging for Pool<'_> {
    fn next_priority(&mut self) -> Priority {
        Priority::default()
    }

    fn reserve(&mut self, _: Priority, sizes: &[usize]) -> Poll<Option<(usize, View)>> {
        assert!(!self.is_reserved, "a second block for one proxy");
        if self.choices.is_rare() {
            return Poll::Pending;
        }
        let index = usize::from(self.choices.byte() % 4);
        // It ends at a guard.
        let block = |&len| self.memory.part((self.memory.len() - len) as u64, len as u64).unwrap();
        self.is_reserved = index < sizes.len();
        Poll::Ready(sizes.get(index).map(|len| (index, block(len))))
    }

    fn release(&mut self, _: bool) {
        self.is_reserved = false;
    }

    fn admit(&mut self, _: ScratchUse) -> bool {
        !self.choices.is_rare()
    }

    fn dismiss(&mut self, _: ScratchUse) {}
}

fn be_a_worker(peers: &mut Peers) {
    let (which, answers) = (peers.choices.byte(), peers.choices.pod::<[u8; 4]>());
    let mut proxy = Proxy::new(peers.config.clone(), (which % 2).into(), (which / 64).into());
    peers.is_worker = true;
    let memory = peers.arena.take(peers.config.scratch_bytes());
    let mut pool = Pool { choices: Choices::new(&answers), memory, is_reserved: false };
    // SAFETY: the peers keep their window.
    (0..4).all(|_| settles(|| unsafe { proxy.poll(peers, &mut pool, drop) }));
}

fn be_a_host(peers: &mut Peers) {
    let engine = Engine::borrowing(peers.config.clone());
    let mut client = Client::new(peers.config.geometry(), 1, peers);
    let mut running = Vec::new();
    (0..6).all(|token| {
        let command = peers.command(Location::Offloaded);
        // SAFETY: the peers keep the buffers and the tables for longer than the client lives.
        unsafe {
            if engine.check(&command, peers).is_ok() {
                client.submit(token, &command, engine.submitted(), peers);
                running.push(token);
            }
        }
        let mut complete = |token| {
            running.remove(running.binary_search(&token).expect("a call ended twice"));
        };
        settles(|| client.poll(peers, &mut complete))
    });
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut peers = Peers::new(input);
    peers.choices.pick(&[be_a_worker as fn(&mut Peers), be_a_host])(&mut peers);
    peers.arena.check_guards();
});
