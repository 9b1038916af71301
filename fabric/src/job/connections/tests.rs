//! The test plays a peer on another machine, over loopback.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

use super::*;
use crate::timeouts::never;
use crate::wait::sleep;

const PEER: PeerId = 7;

fn cause() -> Error {
    Error::new(ErrorKind::PeerLost, "refused")
}

/// Returns the peer's end.
fn adopt(connections: &mut Connections, direction: Direction) -> ControlConnection {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let ours = ControlConnection::new(listener.accept().unwrap().0, never()).unwrap();
    connections.adopt(PEER, direction, ours).unwrap();
    ControlConnection::new(theirs, never()).unwrap()
}

fn greet(theirs: &mut ControlConnection) {
    theirs.send(&Message::Notifications(Vec::new())).unwrap();
}

fn reset(theirs: ControlConnection) {
    set_socket_linger(theirs.stream(), Some(Duration::ZERO)).unwrap();
}

fn next(connections: &mut Connections) -> Received {
    sleep([connections.epoll.as_fd()], Some(Instant::now() + Duration::from_secs(10)));
    connections.receive().expect("nothing came")
}

fn loss(connections: &mut Connections) -> Loss {
    loop {
        if let Received::Lost(_, loss) = next(connections) {
            return loss;
        }
    }
}

fn connecting() -> Connections {
    let mut connections = Connections::new(Poller::new().unwrap());
    connections.peers.entry(PEER).or_default().is_connecting = true;
    connections
}

#[test]
fn a_death_is_certain_although_the_peer_left_a_message_unread() {
    let mut connections = connecting();
    let [mut writing, reading] =
        [Direction::In, Direction::Out].map(|it| adopt(&mut connections, it));
    greet(&mut writing);
    drop((reading, writing));
    assert!(matches!(
        loss(&mut connections),
        Loss::Died { is_certain: true, is_complete: true, .. }
    ));
}

#[test]
fn nothing_is_read_before_it_can_be_answered() {
    let mut connections = connecting();
    let mut writing = adopt(&mut connections, Direction::In);
    greet(&mut writing);
    assert!(connections.receive().is_none());
    let _reading = adopt(&mut connections, Direction::Out);
    assert!(matches!(next(&mut connections), Received::Notifications(..)));
}

#[test]
fn a_peer_that_leaves_between_the_two_connects_is_heard_out() {
    let mut connections = connecting();
    let mut writing = adopt(&mut connections, Direction::In);
    greet(&mut writing);
    writing.send(&Message::Goodbye).unwrap();
    drop(writing);
    assert!(matches!(connections.end_connecting(PEER, Err(cause())), Received::HalfClosed(..)));
    assert!(matches!(next(&mut connections), Received::Notifications(..)));
    assert!(matches!(loss(&mut connections), Loss::Left));
}

#[test]
fn the_close_of_an_abandoned_handshake_proves_no_later_death() {
    let mut connections = connecting();
    let [mut writing, _reading] =
        [Direction::In, Direction::Out].map(|it| adopt(&mut connections, it));
    drop(adopt(&mut connections, Direction::In));
    assert!(matches!(next(&mut connections), Received::Nothing));
    greet(&mut writing);
    assert!(matches!(next(&mut connections), Received::Notifications(..)));
    reset(writing);
    assert!(matches!(loss(&mut connections), Loss::Died { is_certain: false, .. }));
}

#[test]
fn only_a_peer_that_is_still_half_closed_is_given_up() {
    let mut connections = connecting();
    assert!(connections.give_up(PEER, cause(), Duration::ZERO).is_none());
    let [_writing, reading] = [Direction::In, Direction::Out].map(|it| adopt(&mut connections, it));
    reset(reading);
    assert!(matches!(next(&mut connections), Received::HalfClosed(..)));
    assert!(connections.give_up(PEER, cause(), Duration::MAX).is_none());
    assert!(connections.give_up(PEER, cause(), Duration::ZERO).is_some());
}
