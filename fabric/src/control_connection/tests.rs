use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use super::*;

const AGES: Duration = Duration::from_secs(60);

fn pair() -> [ControlConnection; 2] {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let streams = [client, listener.accept().unwrap().0];
    streams.map(|stream| ControlConnection::new(stream, Instant::now() + AGES).unwrap())
}

fn await_bytes(connection: &ControlConnection) {
    assert!(
        block_on(readable(&[connection.stream().as_fd()], Some(Instant::now() + AGES))).is_some()
    );
}

fn seven() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &8u32.to_le_bytes(), br#"{"Ok":7}"#].concat()
}

#[test]
fn a_message_is_taken_in_piece_by_piece_with_no_wait() {
    let ([peer, mut connection], message) = (pair(), seven());
    for (index, &byte) in message.iter().enumerate().cycle().take(2 * message.len()) {
        peer.stream().write_all(&[byte]).unwrap();
        await_bytes(&connection);
        assert_eq!(connection.try_receive(), Ok((index + 1 == message.len()).then_some(7)));
    }
}

#[test]
fn an_end_that_is_late_takes_a_whole_message_and_waits_for_no_more() {
    let [peer, mut connection] = pair();
    peer.stream().write_all(&[&seven(), &MAGIC[..]].concat()).unwrap();
    await_bytes(&connection);
    connection.deadline = Instant::now();
    assert_eq!(connection.receive_blocking(), Ok(7));
    assert_eq!(connection.receive_blocking::<u8>().unwrap_err().kind(), ErrorKind::Timeout);
}

#[test]
fn the_reason_for_giving_up_gets_across_when_both_ends_are_late() {
    let [mut peer, mut connection] = pair();
    let reason = Error::new(ErrorKind::Connect, "lane 1 is dead");
    peer.deadline = Instant::now();
    assert_eq!(peer.send(&7).unwrap_err().kind(), ErrorKind::Timeout);
    peer.refuse(&reason);
    await_bytes(&connection);
    connection.deadline = Instant::now();
    assert_eq!(connection.receive_blocking::<u8>(), Err(reason));
}

#[test]
fn a_peer_that_never_stops_sending_does_not_hold_up_a_failure() {
    let [peer, mut connection] = pair();
    let (flood, until) = (seven().repeat(1000), connection.deadline);
    let sender = thread::spawn(move || {
        while Instant::now() < until && peer.stream().write_all(&flood).is_ok() {}
        Instant::now() < until
    });
    let reason = Error::new(ErrorKind::Connect, "lane 1 is dead");
    assert_eq!(block_on(connection.finish_setup::<()>(Err(reason.clone()))), Err(reason));
    drop(connection);
    assert!(sender.join().unwrap(), "the connection ended only when the peer did");
}

/// The first end fails with `kind`. The second has sent a message, and then fails as `theirs` says
/// or else waits for an answer.
fn restart(kind: ErrorKind, theirs: Option<ErrorKind>) -> [Result<u32>; 2] {
    let [mut first, mut second] = pair();
    let go_on = |end: &mut ControlConnection, error, value: u32| {
        block_on(end.restart_setup(error))?;
        block_on(end.exchange(&value))
    };
    second.send(&"unread").unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(move || go_on(&mut first, Error::new(kind, "first"), 1));
        let error = theirs.map(|kind| Error::new(kind, "second"));
        let error = error.unwrap_or_else(|| second.receive_blocking::<()>().unwrap_err());
        let second = go_on(&mut second, error, 2);
        [first.join().unwrap(), second]
    })
}

#[test]
fn both_ends_restart_a_set_up_or_neither_does() {
    use ErrorKind::{Config, Connect, System};
    assert_eq!(restart(System, None), [Ok(2), Ok(1)]);
    assert_eq!(restart(Connect, Some(System)), [Ok(2), Ok(1)]);
    for theirs in [None, Some(Connect)] {
        let refusal = Err(Error::new(Config, "first"));
        assert_eq!(restart(Config, theirs), [refusal.clone(), refusal]);
    }
}
