//! A peer that is played by hand on raw sockets, and gets things wrong.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outrigger_core::link::{Access, LinkError, RemoteKey};
use outrigger_core::memory::View;
use outrigger_fabric::link::Transport;
use outrigger_fabric::settings::Settings;
use outrigger_fabric::task::block_on;
use outrigger_fabric::{ControlConnection, ErrorKind, Result, paths};
use serde_json::{Value, json};

use crate::rig::*;

const SLOT: u8 = 1;
const PUT: u8 = 2;
const ACK: u8 = 3;
const STATUS: u8 = 4;

/// A record's prefix, laid out as core/src/stream/record.rs says.
#[derive(Clone, Copy, Default)]
struct Prefix {
    kind: u8,
    connection: u8,
    len: u32,
    number: u64,
    key: u64,
    offset: u64,
    released: u64,
}

impl Prefix {
    fn bytes(self) -> Vec<u8> {
        let mut bytes = vec![self.kind, self.connection, 0, 0];
        bytes.extend(self.len.to_le_bytes());
        let words = [self.number, self.key, self.offset, self.released, 0, 0, 0, 0, 0, self.number];
        bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
        bytes
    }
}

/// A record that tells nothing new.
pub fn empty_ack() -> Vec<u8> {
    Prefix { kind: ACK, ..Prefix::default() }.bytes()
}

fn frame(number: u64, len: usize) -> Prefix {
    Prefix { kind: SLOT, number, len: len as u32, ..Prefix::default() }
}

fn put(remote_key: &RemoteKey, offset: u64, len: usize) -> Prefix {
    let key = u64::from_le_bytes(remote_key.token[..8].try_into().unwrap());
    Prefix { kind: PUT, key, offset, ..frame(0, len) }
}

/// Starts a real end, and swaps proposals with it. Returns its token too.
fn begin(
    settings: Settings,
    leads: bool,
) -> (JoinHandle<Result<AnyLink>>, ControlConnection, Vec<u8>) {
    let [mut theirs, mut control] = control_connections(LOOPBACK);
    let real = thread::spawn(move || {
        block_on(paths::establish(&mut theirs, &spec(settings, leads), Transport::Tcp))
    });
    let lanes = json!({"source": "default", "line": null, "qps": 1, "ports": []});
    let proposal: Value =
        block_on(control.exchange(&json!({"lanes": lanes, "token": vec![7; 16]}))).unwrap();
    (real, control, serde_json::from_value(proposal["token"].clone()).unwrap())
}

/// A real end, and the raw sockets of its lanes. `meddle` gets each listener's port first.
fn connect_after<T>(lanes: usize, meddle: impl Fn(u16) -> T) -> ([End; 1], Vec<TcpStream>) {
    let (real, mut control, token) = begin(unpinned(lanes as u32), false);
    let ports = block_on(control.exchange(&vec![0u16; lanes])).unwrap();
    block_on(control.exchange(&vec![false; lanes])).unwrap();
    let _strays: Vec<_> = ports.iter().map(|&port| meddle(port)).collect();
    let connect = |(index, port): (u64, u16)| {
        let mut socket = TcpStream::connect((LOOPBACK, port)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.write_all(&[&token[..], &index.to_le_bytes(), &[0; 8]].concat()).unwrap();
        socket
    };
    let sockets = (0..).zip(ports).map(connect).collect();
    block_on(control.exchange(&json!("AllOpen"))).unwrap();
    ([End::new(real.join().unwrap().unwrap())], sockets)
}

fn connect(lanes: usize) -> ([End; 1], Vec<TcpStream>) {
    connect_after(lanes, |_| ())
}

/// Polls until `found` has something, and takes no frame.
fn poll_until<T>(end: &mut End, mut found: impl FnMut(&mut AnyLink) -> Option<T>) -> T {
    for _ in 0..TIMEOUT.as_millis() {
        end.link.poll();
        end.link.flush();
        if let Some(value) = found(&mut end.link) {
            return value;
        }
        thread::sleep(Duration::from_millis(1));
    }
    panic!("the link is stuck");
}

fn assert_refused(end: &mut End, complaint: &str) {
    let error = poll_until(end, |link| link.failure());
    assert!(matches!(error, LinkError::Protocol(what) if what.contains(complaint)), "{error}");
}

fn expose(end: &mut End, window: &mut [u8]) -> RemoteKey {
    let view = View::private(window.as_mut_ptr(), window.len());
    // SAFETY: each test keeps the window until it has finished with the link.
    unsafe { end.link.expose(view, Access::Write) }.unwrap().unwrap()
}

#[test]
fn bad_records_end_the_link_with_their_cause() {
    let control = |kind| Prefix { kind, ..Prefix::default() };
    let cases: [(&[Prefix], &str); 10] = [
        (&[control(0)], "no known kind"),
        (&[Prefix { len: 1, ..control(ACK) }], "no known kind"),
        (&[frame(0, SEGMENT + 1)], "longer than a segment"),
        (&[frame(32, 0)], "without credit"),
        (&[frame(u64::MAX, 0)], "without credit"),
        (&[frame(3, 0), frame(3, 0)], "came twice"),
        (&[Prefix { released: 1, ..control(ACK) }], "before it was sent"),
        (&[Prefix { key: 1024, ..control(PUT) }], "no open window"),
        (&[Prefix { connection: 2, ..control(STATUS) }], "no connection"),
        (&[Prefix { number: u64::MAX, ..control(STATUS) }], "never opened"),
    ];
    for lanes in [1, 2] {
        for (records, complaint) in cases {
            let ([mut end], mut sockets) = connect(lanes);
            records.iter().for_each(|record| sockets[0].write_all(&record.bytes()).unwrap());
            assert_refused(&mut end, complaint);
        }
    }
}

#[test]
fn a_put_outside_its_window_writes_nothing() {
    for (offset, len) in [(0, 101), (100, 1), (u64::MAX, 2)] {
        let ([mut end], mut sockets) = connect(1);
        let mut memory = [0; 300];
        let remote_key = expose(&mut end, &mut memory[100..200]);
        sockets[0]
            .write_all(&[put(&remote_key, offset, len).bytes(), vec![1; len]].concat())
            .unwrap();
        assert_refused(&mut end, "outside its window");
        assert_eq!(memory, [0; 300]);
    }
}

#[test]
fn a_put_stops_when_its_window_is_revoked_or_the_link_is_quiesced() {
    for quiesce in [false, true] {
        let ([mut end], mut sockets) = connect(1);
        let mut window = [0; 200];
        let remote_key = expose(&mut end, &mut window);
        sockets[0].write_all(&[put(&remote_key, 0, 200).bytes(), vec![1; 100]].concat()).unwrap();
        poll_until(&mut end, |link| (link.stats().copied_bytes == 100).then_some(()));
        sockets[0].write_all(&[2; 100]).unwrap();
        if quiesce {
            assert!(end.link.quiesce());
            end.link.poll();
        } else {
            end.link.revoke(&remote_key);
            assert_refused(&mut end, "no open window");
        }
        assert_eq!(window[..], [[1; 100], [0; 100]].concat());
    }
}

#[test]
fn a_record_may_come_a_byte_at_a_time() {
    let ([mut end], mut sockets) = connect(1);
    for byte in [frame(0, 3).bytes(), vec![7, 8, 9]].concat() {
        assert!(end.link.peek().unwrap().is_none());
        sockets[0].write_all(&[byte]).unwrap();
        end.link.poll();
    }
    let incoming = poll_until(&mut end, |link| link.peek().unwrap());
    // SAFETY: the frame has not been released.
    assert_eq!(unsafe { std::slice::from_raw_parts(incoming.payload.unwrap(), 3) }, [7, 8, 9]);
}

#[test]
fn the_end_of_one_lane_hides_no_frame_on_another() {
    let ([mut end], mut sockets) = connect(2);
    sockets.remove(0).write_all(&frame(1, 0).bytes()).unwrap();
    // The status shows that the end of the first lane has been seen.
    sockets[0].set_nonblocking(true).unwrap();
    poll_until(&mut end, |_| sockets[0].read(&mut [0; 1024]).ok());
    sockets.remove(0).write_all(&frame(0, 0).bytes()).unwrap();
    for number in 0..2 {
        assert_eq!(poll_until(&mut end, |link| link.peek().unwrap()).header.value.get(), number);
        end.link.release().unwrap();
    }
    assert_eq!(poll_until(&mut end, |link| link.peek().err()), LinkError::Closed);
}

#[test]
fn a_false_ack_frees_no_source_that_is_still_to_be_written() {
    let (mut ends, mut sockets) = connect(1);
    ends[0].quota = 1 << 20;
    let error = loop {
        // Acknowledges everything, and reads nothing.
        let sent = ends[0].sent;
        let ack = Prefix { kind: ACK, released: sent, ..Prefix::default() };
        sockets[0].write_all(&ack.bytes()).unwrap();
        if let Err(error) = try_run(&mut ends, |ends| ends[0].sent > sent) {
            break error;
        }
    };
    assert_eq!(error, LinkError::Protocol("a frame was acknowledged before it was sent"));
}

#[test]
fn stray_connections_disturb_nothing() {
    let ([mut end], mut sockets) = connect_after(2, |port| {
        let stray = |says: &[u8]| {
            let mut socket = TcpStream::connect((LOOPBACK, port)).unwrap();
            socket.write_all(says).unwrap();
            socket
        };
        drop(stray(b"gone"));
        let mut strays = vec![stray(&[0; 32]), stray(&[9; 4000]), stray(b"GET /")];
        strays.extend((0..40).map(|_| stray(b"")));
        strays
    });
    sockets[1].write_all(&frame(0, 0).bytes()).unwrap();
    assert_eq!(poll_until(&mut end, |link| link.peek().unwrap()).len, 0);
}

#[test]
fn a_pair_of_ports_that_is_taken_gets_another_destination_port() {
    let (real, mut control, token) = begin(pinned(&[61181, 61181]), true);
    let listeners = [(); 2].map(|()| TcpListener::bind((LOOPBACK, 0)).unwrap());
    let [first, second] = [0, 1].map(|index| listeners[index].local_addr().unwrap().port());

    let ports = block_on(control.exchange(&[first, 0, first, 0])).unwrap();
    assert_eq!(block_on(control.exchange(&[false; 4])).unwrap(), [false, false, true, false]);
    block_on(control.exchange(&[0, 0, second, 0])).unwrap();
    assert_eq!(block_on(control.exchange(&[false; 4])).unwrap(), [false; 4]);

    let _ours = [1u64, 3].map(|index| {
        let mut socket = TcpStream::connect((LOOPBACK, ports[index as usize])).unwrap();
        socket.write_all(&[&token[..], &index.to_le_bytes(), &[0; 8]].concat()).unwrap();
        socket
    });
    block_on(control.exchange(&json!("AllOpen"))).unwrap();
    let _link = real.join().unwrap().unwrap();
    assert_eq!(listeners.map(|listener| listener.accept().unwrap().1.port()), [61181; 2]);
}

#[test]
fn a_peer_that_miscounts_the_lanes_is_refused() {
    let (real, mut control, _) = begin(unpinned(2), true);
    control.send(&[1]).unwrap();
    assert_eq!(real.join().unwrap().err().unwrap().kind(), ErrorKind::Protocol);
}
