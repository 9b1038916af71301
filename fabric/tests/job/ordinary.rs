//! Jobs that start and end as they should.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use outrigger_core::engine::Channel;
use outrigger_fabric::job::{Applicant, Group};
use outrigger_fabric::link::Transport;
use outrigger_fabric::{Error, ErrorKind};

use crate::support::*;

#[test]
fn every_rank_gets_every_extra_and_one_key() {
    for size in [1, 2, 3, 32] {
        let port = Port::new();
        let joined = each(0..size, |rank| {
            let applicant = Applicant::new(Ok(Arc::new(settings())), Ok(rank * 10)).unwrap();
            applicant.rendezvous(&port.launch(rank, size)).unwrap()
        });
        for ((group, extras), rank) in joined.iter().zip(0..) {
            assert_eq!((group.rank(), group.size(), group.topology().hosts()), (rank, size, 1));
            assert_eq!(*extras, (0..size).map(|rank| rank * 10).collect::<Vec<_>>());
            assert_eq!(group.key(), joined[0].0.key());
            assert_eq!(
                group.contacts()[rank as usize].addresses(),
                [IpAddr::from(Ipv4Addr::LOCALHOST)]
            );
        }
    }
}

#[test]
fn communicators_follow_each_other_on_one_port() {
    let port = Port::new();
    let keys = each(0..3, |rank| {
        let meet = |_| meet(&port.launch(rank, 3), settings()).unwrap().key();
        (0..10).map(meet).collect::<Vec<_>>()
    });
    assert!(keys.iter().all(|theirs| *theirs == keys[0]));
    assert!(keys[0].windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn several_groups_form_at_once_from_padded_cards() {
    let parents = groups(4);
    let keys = each([[0, 1, 2], [3, 1, 0], [2, 3, 1]], |members| {
        let applicants = members.map(|rank| applicant(settings()).beside(&parents[rank]));
        let cards = applicants.each_ref().map(|applicant| [applicant.card(), vec![0; 9]].concat());
        let groups = each(applicants.into_iter().zip(0..), |(applicant, rank)| {
            applicant.join(rank, &cards).unwrap().0
        });
        assert!(groups.iter().all(|group| group.key() == groups[0].key()));
        groups[0].key()
    });
    assert!(keys[0] != keys[1] && keys[1] != keys[2]);
}

#[test]
fn both_ends_get_one_link_whoever_asks() {
    let groups = groups(2);
    let link = |group: &Group| {
        let (peer, channel, link) = when_rung(group, |group| group.connector().take()).unwrap();
        assert_eq!((peer, link.transport()), (1 - group.rank(), Transport::Shm));
        (channel, link)
    };
    for (asker, channel) in [(0, Channel::Collective), (1, Channel::Tagged)] {
        groups[asker].connector().request(1 - asker as u32, channel);
        assert!(each(&groups, link).iter().all(|link| link.0 == channel));
    }
}

#[test]
fn ranks_that_all_ask_at_once_get_each_link_once() {
    let groups = groups(10);
    let links = each(&groups, |group| {
        let peers: Vec<_> = (0..10).filter(|&peer| peer != group.rank()).collect();
        for &peer in peers.iter().chain(&peers) {
            group.connector().request(peer, Channel::Collective);
        }
        let take = |_| when_rung(group, |group| group.connector().take()).unwrap();
        let mut links: Vec<_> = peers.iter().map(take).collect();
        links.sort_by_key(|link| link.0);
        assert_eq!(links.iter().map(|link| link.0).collect::<Vec<_>>(), peers);
        links
    });
    assert!(groups.iter().all(|group| group.connector().take().is_none()));
    drop(links);
}

#[test]
fn the_first_failure_reaches_every_rank() {
    let groups = groups(9);
    let error = Error::new(ErrorKind::Aborted, "rank 4 gave up").blaming([4]);
    groups[4].report(error.clone());
    for group in &groups {
        assert_eq!(when_rung(group, Group::failure), error);
        group.report(Error::new(ErrorKind::Timeout, "a consequence"));
        assert_eq!(group.failure().unwrap(), error);
    }
}

#[test]
fn ranks_that_leave_are_no_failure_and_cut_nobody_off() {
    // Ranks 0 and 11 of 32 are not neighbours.
    let (stay, leave): (Vec<_>, Vec<_>) =
        groups(32).into_iter().partition(|group| [0, 11].contains(&group.rank()));
    each(leave, |group| group.note_call(if group.rank() == 20 { 5 } else { 9 }));
    stay[0].report(Error::new(ErrorKind::Aborted, "the only failure"));
    for group in &stay {
        assert_error(&when_rung(group, Group::failure), ErrorKind::Aborted, "the only failure");
    }
}

#[test]
fn every_rank_hears_who_left_after_the_fewest_calls() {
    let mut groups = groups(9);
    for (rank, calls) in [(8, 7), (7, 5), (6, 6)] {
        groups.remove(rank).note_call(calls);
    }
    for group in &groups {
        when_rung(group, |group| group.departed().filter(|&departed| departed == (7, 5)));
        assert_eq!(group.failure(), None);
    }
}

#[test]
fn a_transport_that_one_end_forces_is_used_by_both() {
    let port = Port::new();
    let groups = each([None, Some(Transport::Tcp)].into_iter().zip(0..), |(transport, rank)| {
        let mut settings = settings();
        settings.transport = transport;
        meet(&port.launch(rank, 2), settings).unwrap()
    });
    groups[0].connector().request(1, Channel::Collective);
    let links =
        each(&groups, |group| when_rung(group, |group| group.connector().take()).unwrap().2);
    assert!(links.iter().all(|link| link.transport() == Transport::Tcp));
}

#[test]
fn a_failure_of_any_length_is_passed_on() {
    let groups = groups(2);
    groups[0].report(Error::new(ErrorKind::Aborted, "\"é".repeat(200_000)).blaming(0..16_384));
    assert_error(&when_rung(&groups[1], Group::failure), ErrorKind::Aborted, "...");
}
