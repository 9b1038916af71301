//! A DPU's worker whose host and peers say anything, and a host whose DPU does.

#![no_main]

use outrigger_core::engine::{Engine, Place};
use outrigger_core::offload::{Client, Proxy};
use outrigger_fuzz::{Peers, settles};

fn be_a_worker(engine: Engine, peers: &mut Peers) {
    let mut proxy = Proxy::new(engine, peers.choices.byte() as u16 % 2);
    // SAFETY: the peers keep their window.
    (0..4).all(|_| settles(|| unsafe { proxy.poll(peers, drop) }));
}

fn be_a_host(engine: Engine, peers: &mut Peers) {
    let mut client = Client::new(peers.config.geometry(), 1, peers);
    let mut running = Vec::new();
    (0..6).all(|token| {
        let command = peers.command(Place::Elsewhere);
        // SAFETY: the peers keep the buffers and the tables for longer than the client lives.
        unsafe {
            if engine.check(&command, peers).is_ok() {
                client.submit(token, &command, &engine, peers);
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
    let scratch = peers.arena.take(peers.config.scratch_bytes());
    // SAFETY: the scratch is the engine's alone.
    let engine = unsafe { Engine::new(peers.config.clone(), scratch) }.unwrap();
    peers.choices.pick(&[be_a_worker as fn(_, &mut Peers), be_a_host])(engine, &mut peers);
    peers.arena.check_guards();
});
