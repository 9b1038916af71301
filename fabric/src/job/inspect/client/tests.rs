//! The deadline holds whatever the rank does. The test plays the rank.

use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::thread;

use super::*;
use crate::job::inspect::Reply;
use crate::timeouts::RATE_SAMPLE;

const MEMBER: &str = r#"{"endpoint":1,"host":"n","is_threadless":false,"reply":"NotAsked"}"#;

#[test]
fn the_replies_that_have_come_are_kept_when_the_rank_stalls_or_ends() {
    for ends in [false, true] {
        let (ours, mut rank) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        write!(rank, "[{MEMBER},{MEMBER}]\n[1,\"Gone\"]\n[7,\"Gone\"]\n[0,\"Go").unwrap();
        let _open = (!ends).then_some(rank);
        let report = block_on(receive(ours, Instant::now() + RATE_SAMPLE)).unwrap().unwrap();
        assert!(matches!([&report[0].reply, &report[1].reply], [Reply::NotAsked, Reply::Gone]));
    }
}

#[test]
fn nothing_more_is_read_after_the_deadline_although_more_has_come() {
    let (ours, mut rank) = UnixStream::pair().unwrap();
    write!(rank, "[{MEMBER}]\n[0,\"Gone\"]\n").unwrap();
    let report = block_on(receive(ours, Instant::now())).unwrap().unwrap();
    assert!(matches!(report[0].reply, Reply::NotAsked));
}

#[test]
fn a_rank_that_never_greets_or_never_reports_is_given_up() {
    let (job, endpoint) = ("1".to_owned().try_into().unwrap(), fastrand::u64(..));
    let address = SocketAddr::from_abstract_name(socket::name(job, endpoint)).unwrap();
    let listener = UnixListener::bind_addr(&address).unwrap();
    let rank = [LocalProcess { job, endpoint, pid: 0, uid: geteuid().as_raw() }];
    let ask = || ask_for_report(&rank, Instant::now() + RATE_SAMPLE).unwrap();
    thread::scope(|scope| {
        let asking = scope.spawn(ask);
        let (mut client, _) = listener.accept().unwrap();
        // It fails if the client has given up already.
        let _ = client.write_all(&[socket::ADMITTED]);
        assert!(asking.join().unwrap().is_none());
    });
    assert!(ask().is_none());
}
