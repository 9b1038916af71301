//! Orders of events that whole jobs meet too seldom. The test plays the daemon.

#![allow(unsafe_code)]

use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{Command, Config};
use outrigger_core::memory::Span;
use outrigger_core::schedule::Tuning;
use outrigger_fabric::ControlConnection;
use outrigger_fabric::connect::choose_geometry;
use outrigger_fabric::endpoint::{Links, Member, engine_config};
use outrigger_fabric::link::LinkContext;
use outrigger_fabric::session::{CommunicatorSpec, Event, Request, SessionInfo};
use outrigger_fabric::settings::DaemonAddress;
use outrigger_fabric::timeouts::never;

use super::client::{Mode, Unfinished};
use super::session::Established;
use super::standby::{Standby, StandbyPoll};
use super::{Client, Daemons, Reconnector, Session};
use crate::{Communicator, DataType, Error, ErrorKind, ReduceOp, Result};

/// Runs `work` on each rank of a job that has no daemons. None leaves before all are done.
fn on_ranks<T: Send>(ranks: usize, work: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    let (addresses, barrier) = (Mutex::new(vec![Vec::new(); ranks]), Barrier::new(ranks));
    let run = |rank: usize| {
        let builder = Communicator::builder().offload(false).set("OUTRIGGER_ADDR", "127.0.0.1");
        let world = builder.connect_by(rank, |address| {
            addresses.lock().unwrap()[rank] = address.to_vec();
            barrier.wait();
            Ok::<_, Error>(addresses.lock().unwrap().clone())
        });
        let outcome = work(world.as_ref().unwrap());
        barrier.wait();
        outcome
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never came");
        thread::sleep(Duration::from_millis(1));
    }
}

fn with_links<T>(world: &Communicator, work: impl FnOnce(&mut Links<'_>) -> T) -> T {
    world.progress();
    work(&mut world.handle.enter(&mut world.handle.lock()).1)
}

fn config(world: &Communicator) -> Config {
    let group = &world.handle.group;
    let geometry = choose_geometry(group.members().iter().map(|it| &*it.address));
    engine_config(group.rank(), group.members(), geometry, Tuning::new(None, false)).unwrap()
}

/// A session that has been granted, and the daemon's end of it.
fn established(world: &Communicator) -> (Established, ControlConnection) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = listener.local_addr().unwrap();
    let ends = [TcpStream::connect(socket).unwrap(), listener.accept().unwrap().0];
    let [connection, daemon] = ends.map(|end| ControlConnection::new(end, never()).unwrap());
    let address =
        DaemonAddress { host: socket.ip().to_string(), port: socket.port(), device: None };
    let info = SessionInfo { address: world.handle.group.members()[0].address.clone(), workers: 1 };
    (Established { address, connection, info, links: Vec::new() }, daemon)
}

fn session(world: &Communicator, established: Established) -> Arc<Session> {
    let control = &world.handle.endpoint.control;
    Arc::new(Session::new(established, control, |_| unreachable!("it has no links")).unwrap())
}

fn reconnector(
    world: &Communicator,
    Established { address, .. }: &Established,
) -> Arc<Reconnector> {
    Arc::new(Reconnector::new(address.clone(), (*world.settings).clone(), LinkContext::default()))
}

/// Has `session` run the communicator under this `id`.
fn start(world: &Communicator, session: &Session, id: u64) {
    let spec = CommunicatorSpec {
        rank: 0,
        members: [Member { address: Arc::clone(&session.info.address), id }].into(),
        workers: 1,
        algorithm: None,
        reproducible: false,
        timeout: Duration::ZERO,
        preconnect: false,
    };
    session.start(&world.handle.group, spec);
}

fn sum_of(data: &mut u32) -> Command {
    let call = Call::new(Collective::Allreduce, DataType::U32, 1).with_op(ReduceOp::Sum);
    Command::in_place(call, Span::private((&raw mut *data).cast_const().cast(), size_of::<u32>()))
}

/// Has each rank's standby add up ones, as the collective with that rank's number.
fn sum_on_standby(numbers: [u64; 2], was_posted: bool) -> Vec<Result<u32>> {
    on_ranks(2, |world| {
        let (mut standby, mut data) = (Standby::new(config(world)), 1);
        let (command, number) = (sum_of(&mut data), numbers[world.rank()]);
        with_links(world, |links| {
            standby.begin(Some(number), was_posted, None, &mut links.standby())
        })?;
        until(|| {
            // SAFETY: the data is so small that links copy it.
            match with_links(world, |it| unsafe { standby.poll(Some(&command), &mut it.standby()) })
            {
                Ok(StandbyPoll::Pending(_)) => None,
                step => Some(step),
            }
        })?;
        world.progress();
        Ok(data)
    })
}

#[test]
fn the_hosts_never_pair_different_collectives() {
    assert!(sum_on_standby([5, 5], true).into_iter().all(|sum| sum.unwrap() == 2));
    for outcome in sum_on_standby([5, 6], false) {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
    }
}

/// A root can do that if a daemon is stopped between its votes until another's drain times out.
#[test]
fn a_collective_that_only_some_ranks_finished_on_their_dpus_is_no_mismatch() {
    for outcome in sum_on_standby([5, 6], true) {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PeerLost);
    }
}

/// It may have completed calls for the other ranks, which must then not run again on the hosts.
#[test]
fn a_communicator_that_ended_before_a_drain_does_not_pass_for_one_that_never_began() {
    on_ranks(1, |world| {
        let (established, mut daemon) = established(world);
        let session = session(world, established);
        let [listed, ended, unread] = [7, 8, 9];
        [listed, ended, unread].into_iter().for_each(|id| start(world, &session, id));
        daemon.send(&Event::Withdrawn(listed, 5)).unwrap();
        daemon.send(&Event::Drained { opens: 2 }).unwrap();
        let from =
            |id| until(|| Some(session.health(id)).filter(|it| it.fault.is_some())).withdrawn_from;
        assert_eq!([listed, ended, unread].map(from), [Some(5), None, Some(1)]);
    });
}

/// A client that has posted collective 1, and the daemon's end of its session.
fn client_with_a_call(world: &Communicator) -> (Client, ControlConnection) {
    let ((established, daemon), group) = (established(world), &world.handle.group);
    let daemons = Daemons { reconnector: reconnector(world, &established), sessions: None };
    let mut client = with_links(world, |links| {
        Client::new(&daemons, group, (&world.settings, config(world)), false, links)
    });
    let session = session(world, established);
    start(world, &session, client.id);
    (client.session, client.mode) = (Some(session), Mode::Dpu);
    (client.cutoff, client.last_posted) = (None, 1);
    client.collectives.push_back(Unfinished { token: 0, number: 1, command: sum_of(&mut 0) });
    (client, daemon)
}

fn has_left(world: &Communicator, client: &mut Client) -> bool {
    client.housekeep(false, Instant::now()).unwrap();
    with_links(world, |links| client.poll_restart(links, drop)).unwrap();
    client.mode != Mode::Dpu
}

/// Rank 1's daemon says nothing unasked, like one that is still connecting to rank 0's.
#[test]
fn a_collective_that_one_daemon_withdraws_is_asked_back_from_every_other() {
    on_ranks(2, |world| {
        let (mut client, mut daemon) = client_with_a_call(world);
        if world.rank() == 1 {
            until(|| {
                assert!(!has_left(world, &mut client), "its daemon may have touched the data");
                client.cutoff
            });
            assert!(matches!(daemon.receive_blocking().unwrap(), Request::Open(_)));
            assert!(matches!(daemon.receive_blocking().unwrap(), Request::Withdraw(_, 1)));
        }
        daemon.send(&Event::Withdrawn(client.id, 1)).unwrap();
        until(|| has_left(world, &mut client).then_some(()));
    });
}

#[test]
fn a_collective_that_its_own_daemon_has_begun_is_not_taken_back_whatever_the_cutoff() {
    on_ranks(1, |world| {
        let (mut client, mut daemon) = client_with_a_call(world);
        world.handle.group.announce_cutoff(0, 1);
        daemon.send(&Event::Withdrawn(client.id, 2)).unwrap();
        until(|| client.health().withdrawn_from);
        assert!(!has_left(world, &mut client));
    });
}

#[test]
fn a_new_session_is_not_offered_if_its_daemon_has_since_gone() {
    on_ranks(1, |world| {
        for has_gone in [false, true] {
            let (established, mut daemon) = established(world);
            if has_gone {
                daemon.send(&Event::Draining).unwrap();
                established.connection.stream().peek(&mut [0]).unwrap();
            }
            let (reconnector, control) =
                (reconnector(world, &established), &world.handle.endpoint.control);
            reconnector.end_attempt(Ok(established));
            assert_eq!(with_links(world, |it| reconnector.poll(control, it)).is_none(), has_gone);
        }
    });
}
