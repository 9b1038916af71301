//! Two machines, as network namespaces that have no route to anything else.

#![allow(unsafe_code)]

mod firewalls;

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::{env, thread};

use outrigger_fabric::connect::{Listener, SessionPolicy, connect_to_daemon};
use outrigger_fabric::job::{Group, Launch, local_addresses};
use outrigger_fabric::link::Transport;
use outrigger_fabric::settings::Settings;
use outrigger_fabric::{Error, ErrorKind};
use rustix::thread::move_into_link_name_space;

use crate::failures::{PLACE, Victim};
use crate::listener::{connector, daemon, outcome};
use crate::support::*;

/// The address that both machines have, as DPUs do on the link to their hosts.
const PRIVATE: &str = "192.168.100.2";

struct Machine(File);

impl Machine {
    fn new() -> Self {
        let create = || {
            // SAFETY: only this thread's network namespace changes.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "this test needs root");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        thread::spawn(create).join().unwrap()
    }

    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), None).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    fn ip(&self, command: &str) {
        let status = self.run(|| Command::new("ip").args(command.split(' ')).status().unwrap());
        assert!(status.success(), "ip {command}");
    }

    /// Has its firewall answer every TCP packet from the other machine with `answer`.
    fn reject(&self, answer: &str) {
        let rules = format!(
            "add table ip wall; add chain ip wall input {{ type filter hook input priority 0; }}; \
             add rule ip wall input iifname eth0 tcp flags & rst == 0 reject with {answer}"
        );
        assert!(self.run(|| Command::new("nft").arg(rules).status().unwrap()).success());
    }
}

/// 10.9.0.1 and 10.9.0.2.
fn machines() -> [Machine; 2] {
    let machines = [Machine::new(), Machine::new()];
    let second = format!("/proc/{}/fd/{}", process::id(), machines[1].0.as_raw_fd());
    machines[0].ip(&format!("link add eth0 type veth peer name eth0 netns {second}"));
    for (machine, number) in machines.iter().zip(1..) {
        machine.ip(&format!("address add {PRIVATE}/32 dev lo"));
        machine.ip(&format!("address add 10.9.0.{number}/24 dev eth0"));
        machine.ip("link set lo up");
        machine.ip("link set eth0 up");
    }
    machines
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Starts ranks on `hosts`, each with the variables that it is given.
fn start(
    hosts: &[&Machine],
    words: impl Fn(usize) -> String + Sync,
) -> Vec<outrigger_fabric::Result<Group>> {
    each(hosts.iter().enumerate(), |(rank, host)| {
        let words =
            format!("RANK={rank} WORLD_SIZE={} OUTRIGGER_JOB_ID=test {}", hosts.len(), words(rank));
        host.run(|| {
            let settings = Settings::from_lookup(variables(&words))?;
            meet(&Launch::from_lookup(&settings, variables(&words))?, settings)
        })
    })
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_find_rank_0_through_the_list_and_pick_a_transport_for_each_peer() {
    let [a, b] = machines();
    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, "10.9.0.77 dpu0\n10.9.0.1 dpu1\n10.9.0.2 dpu2\n").unwrap();
    let words = |_| format!("XCCL_TEAM_DPU_HOST_DPU_LIST={}", list.path().display());
    let groups: Vec<_> = start(&[&b, &a, &b], words).into_iter().map(Result::unwrap).collect();
    let published: Vec<_> = groups[0].members().iter().map(|it| &it.address.node.ips[..]).collect();
    assert_eq!(published, ["10.9.0.2", "10.9.0.1", "10.9.0.2"].map(|text| [ip(text)]));
    let machine = |rank| address(&groups[0], rank).node.machine;
    assert!(machine(0) == machine(2) && machine(0) != machine(1));
    let ends = [(0, &b), (1, &a), (2, &b)].map(|(rank, at)| at.run(|| Links::of(&groups[rank])));
    for (peer, transport) in [(1, Transport::Tcp), (2, Transport::Shm)] {
        b.run(|| ends[0].request(peer));
        let link = ends[0].next().unwrap().1;
        assert_eq!(link.transport(), transport);
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_rank_that_reached_the_root_by_loopback_is_reachable_from_other_hosts() {
    let [a, b] = machines();
    // The first is a name, not an address, and the C library resolves it to loopback.
    let words =
        |rank| format!("OUTRIGGER_ROOT={}:7000", ["0x7f000101", "0x7f000101", "10.9.0.1"][rank]);
    let groups: Vec<_> = start(&[&a, &a, &b], words).into_iter().map(Result::unwrap).collect();
    assert_eq!(address(&groups[2], 1).node.ips, [ip("10.9.0.1")]);
}

/// The same two, also joined by `fast0` as 10.7.0.1 and 10.7.0.2.
fn machines_with_two_networks() -> [Machine; 2] {
    let machines = machines();
    let second = format!("/proc/{}/fd/{}", process::id(), machines[1].0.as_raw_fd());
    machines[0].ip(&format!("link add fast0 type veth peer name fast0 netns {second}"));
    for (machine, number) in machines.iter().zip(1..) {
        machine.ip(&format!("address add 10.7.0.{number}/24 dev fast0"));
        machine.ip("link set fast0 up");
    }
    machines
}

/// The address that each rank publishes first, after checking that all of them agree on it.
fn first_addresses(groups: &[Group]) -> Vec<String> {
    assert!(groups.iter().all(|group| members(group) == members(&groups[0])));
    groups[0].members().iter().map(|it| it.address.node.ips[0].to_string()).collect()
}

#[test]
#[ignore = "needs root and iproute2"]
fn other_libraries_variables_choose_the_interface() {
    let [a, b] = machines_with_two_networks();
    let start = |words| start(&[&a, &b], |_| format!("OUTRIGGER_ROOT=10.9.0.1:7000 {words}"));
    for (words, network) in [
        ("GLOO_SOCKET_IFNAME=fast0 NCCL_SOCKET_IFNAME=eth", "10.7.0"),
        ("NCCL_SOCKET_IFNAME=fa", "10.7.0"),
        ("NCCL_SOCKET_IFNAME=^lo,docker", "10.9.0"),
        ("HCCL_SOCKET_IFNAME=^=lo,eth0", "10.7.0"),
        ("NCCL_SOCKET_IFNAME==fast0 OUTRIGGER_ADDR=eth0", "10.9.0"),
    ] {
        let groups: Vec<_> = start(words).into_iter().map(Result::unwrap).collect();
        assert_eq!(first_addresses(&groups), [1, 2].map(|n| format!("{network}.{n}")), "{words}");
    }
    for met in start("NCCL_SOCKET_IFNAME==fast") {
        assert_error(&met.unwrap_err(), ErrorKind::Config, "selects no interface");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_that_exchange_addresses_take_the_route_to_the_root() {
    let machines = machines_with_two_networks();
    for (words, network) in [
        (["MASTER_ADDR=10.7.0.1"; 2], "10.7.0"),
        (["MASTER_ADDR=10.9.0.1"; 2], "10.9.0"),
        (["MASTER_ADDR=localhost", "MASTER_ADDR=10.7.0.1"], "10.7.0"),
        (["MASTER_ADDR=10.9.0.1 NCCL_SOCKET_IFNAME=fast"; 2], "10.7.0"),
    ] {
        let bootstraps = each(machines.iter().zip(words), |(machine, words)| {
            machine.run(|| {
                let mut settings = Settings::from_lookup(variables(words)).unwrap();
                settings.addresses = local_addresses(&settings, variables(words)).unwrap();
                let bootstrap = bootstrap(settings);
                (bootstrap.address(), bootstrap)
            })
        });
        let (addresses, bootstraps): (Vec<_>, Vec<_>) = bootstraps.into_iter().unzip();
        let groups = each(bootstraps.into_iter().enumerate(), |(rank, bootstrap)| {
            machines[rank].run(|| bootstrap.join(rank as u32, &addresses).unwrap().0)
        });
        assert_eq!(first_addresses(&groups), [1, 2].map(|n| format!("{network}.{n}")), "{words:?}");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_job_on_loopback_listens_nowhere_else() {
    let [a, _b] = machines();
    for group in start(&[&a, &a], |_| "LOCAL_WORLD_SIZE=2 NCCL_SOCKET_IFNAME=eth".to_owned()) {
        let group = group.unwrap();
        let port = address(&group, group.rank()).port;
        a.run(|| TcpListener::bind(("10.9.0.1", port)).unwrap());
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_job_meets_beside_pytorchs_store() {
    let [a, b] = machines();
    let _store = a.run(|| TcpListener::bind("0.0.0.0:29500").unwrap());
    for agent in ["True", "False"] {
        let words = |_| {
            format!("MASTER_ADDR=10.9.0.1 MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE={agent}")
        };
        start(&[&a, &b], words).into_iter().for_each(|group| assert_eq!(group.unwrap().size(), 2));
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn shared_memory_between_machines_is_refused_at_start() {
    let [a, b] = machines();
    for group in start(&[&a, &b], |_| "OUTRIGGER_ROOT=10.9.0.1 OUTRIGGER_TRANSPORT=shm".to_owned())
    {
        assert_error(&group.unwrap_err(), ErrorKind::Config, "are different machines");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn daemons_that_share_a_private_address_reach_each_other() {
    let machines = machines();
    // First by their own choice of addresses, then past a dead one and one that leads to themselves.
    for chosen in [false, true] {
        let daemons = each(machines.iter().zip(["10.9.0.1", "10.9.0.2"]), |(machine, real)| {
            let mut settings = settings();
            settings
                .addresses
                .extend(["10.9.0.77", PRIVATE, real].map(ip).iter().filter(|_| chosen));
            machine.run(|| {
                let daemon =
                    Listener::open("[::]:13337".parse().unwrap(), settings.into()).unwrap();
                let address = daemon.address(Some(ip(PRIVATE)));
                assert!(chosen || address.node.ips[..2] == [real, PRIVATE].map(ip), "{address:?}");
                (daemon, Arc::new(address))
            })
        });
        let ends = [0, 1].map(|end| connector(&daemons[end].0, &daemons[end].1, 0, None));
        machines[0].run(|| ends[0].request(&daemons[0].1, &daemons[1].1, None));
        let links = ends.each_ref().map(|end| outcome(end).unwrap());
        assert_eq!(links.each_ref().map(|link| link.0), [1, 0].map(|end| daemons[end].1.endpoint));
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_daemon_admits_a_distant_host_only_by_secret_or_allow() {
    let [a, b] = machines();
    let admits = |secret, allow: &[&str]| {
        let policy =
            SessionPolicy::new(allow.iter().map(|subnet| subnet.parse().unwrap()).collect());
        let _daemon = b.run(|| daemon("[::]:13337".parse().unwrap(), secret, policy));
        a.run(|| connect_to_daemon("10.9.0.2", 13337, &with_secret(settings(), secret)))
    };
    admits(None, &[]).unwrap();
    a.ip("address add 10.8.0.1/32 dev lo");
    a.ip("route add 10.9.0.2/32 dev eth0 src 10.8.0.1");
    b.ip("route add 10.8.0.1/32 via 10.9.0.1");
    let words = "10.8.0.1 is not this daemon's host";
    assert_error(&admits(None, &[]).unwrap_err(), ErrorKind::Connect, words);
    assert_error(&admits(None, &["10.7.0.0/16"]).unwrap_err(), ErrorKind::Connect, words);
    admits(None, &["10.8.0.0/16"]).unwrap();
    admits(Some("open sesame"), &[]).unwrap();
    let both = admits(Some("open sesame"), &["10.7.0.0/16"]);
    assert_error(&both.unwrap_err(), ErrorKind::Connect, "--allow 10.7.0.0/16,10.8.0.1");
}

/// Starts rank `n` on machine `places[n]`, ends the ranks that are `gone`, cuts the network and has
/// the rest shrink. Expects the `winners` in one group, and a refusal on the other side.
#[track_caller]
fn shrink_across_a_partition(places: &[usize], gone: &[u32], winners: &[u32]) {
    shrink_after(|machines| machines[0].ip("link set eth0 down"), places, gone, winners);
}

#[track_caller]
fn shrink_after(cut: impl Fn(&[Machine; 2]), places: &[usize], gone: &[u32], winners: &[u32]) {
    let machines = machines();
    let hosts = Vec::from_iter(places.iter().map(|&place| &machines[place]));
    let started = start(&hosts, |_| format!("OUTRIGGER_ROOT=10.9.0.{}:7000", places[0] + 1));
    let mut groups = Vec::from_iter(started.into_iter().map(Result::unwrap));
    groups.retain(|group| !gone.contains(&group.rank()));
    cut(&machines);
    let shrunk = each(&groups, |group| {
        // This sends on the established connections, so a firewall may reset those too.
        group.report(Error::new(ErrorKind::Timeout, "a call timed out"));
        hosts[group.rank() as usize].run(|| group.regroup(bootstrap(settings())))
    });
    for (group, shrunk) in groups.iter().zip(&shrunk) {
        if winners.contains(&group.rank()) {
            assert_eq!(shrunk.as_ref().unwrap().2, winners);
        } else {
            let error = shrunk.as_ref().unwrap_err();
            assert_error(error, ErrorKind::PeerLost, "would be no majority of the");
            assert!(
                winners.iter().all(|&rank| error.ranks().contains(&(rank as usize))),
                "{error}"
            );
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn only_the_majority_side_of_a_partition_shrinks() {
    shrink_across_a_partition(&[0, 1, 0, 1, 1], &[], &[1, 3, 4]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_tie_goes_to_the_side_of_the_lowest_rank() {
    shrink_across_a_partition(&[1, 0, 0, 1], &[], &[0, 3]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_that_are_known_to_be_dead_do_not_count_against_a_majority() {
    shrink_across_a_partition(&[0, 1, 1, 1, 1], &[1, 2], &[3, 4]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn ranks_behind_a_firewall_that_rejects_are_not_taken_for_dead() {
    for answer in ["icmp type port-unreachable", "tcp reset"] {
        for walled in [&[0, 1][..], &[0]] {
            let cut = |machines: &[Machine; 2]| {
                walled.iter().for_each(|&index| machines[index].reject(answer));
            };
            shrink_after(cut, &[0, 1, 0, 1], &[], &[0, 2]);
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn one_survivor_of_two_shrinks_if_its_peer_on_another_host_was_killed() {
    let join = |rank| meet(&launch_at(rank, 2, "10.9.0.1:7000"), settings()).unwrap();
    if env::var(PLACE).is_ok() {
        let _group = join(0);
        println!("\nthe victim is ready");
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    for has_unread_message in [false, true] {
        let [a, b] = machines();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"]);
        command.env(PLACE, "a").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut victim = a.run(|| Victim(command.spawn().unwrap()));
        let group = b.run(|| join(1));
        victim.await_words("the victim is ready");
        // Its kernel then resets a connection, within moments of start-up's messages.
        if has_unread_message {
            victim.stop();
            group.report(Error::new(ErrorKind::Timeout, "a call timed out"));
        }
        drop(victim);
        assert_eq!(b.run(|| group.regroup(bootstrap(settings()))).unwrap().2, [1]);
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_coordinator_believes_a_survivor_that_saw_a_rank_go() {
    // Ranks 3, 5 and 9 are neighbours of rank 1, but not of rank 0.
    let places = [0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1];
    shrink_after(|_| {}, &places, &Vec::from_iter(2..12), &[0, 1]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_coordinator_believes_a_survivor_on_a_dead_ranks_machine() {
    // Most of these are neighbours of neither rank 0 nor rank 1.
    let places = Vec::from_iter((0..32).map(|rank| usize::from(rank > 0)));
    shrink_after(|_| {}, &places, &Vec::from_iter(2..32), &[0, 1]);
}
