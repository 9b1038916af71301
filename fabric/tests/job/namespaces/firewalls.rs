//! Machines behind firewalls and port mappings, and on networks that do not all meet.

use std::time::Duration;

use itertools::Itertools;
use outrigger_fabric::task::block_on;
use outrigger_fabric::timeouts::SLOW_CONNECT;

use super::*;

impl Machine {
    fn nft(&self, rules: &str) {
        assert!(self.run(|| Command::new("nft").arg(rules).status().unwrap()).success(), "{rules}");
    }

    /// Has its firewall give `verdict` to new connections from outside that match `which`.
    fn block(&self, which: &str, verdict: &str) {
        self.nft(&format!(
            "add table ip wall; add chain ip wall input {{ type filter hook input priority 0; }}; \
             add rule ip wall input iifname != lo tcp flags & (syn|ack) == syn {which} {verdict}"
        ));
    }
}

/// Joins two machines as `network`.1 and `network`.2.
fn cable(name: &str, network: &str, ends: [&Machine; 2]) {
    let second = format!("/proc/{}/fd/{}", process::id(), ends[1].0.as_raw_fd());
    ends[0].ip(&format!("link add {name} type veth peer name {name} netns {second}"));
    for (machine, number) in ends.iter().zip(1..) {
        machine.ip(&format!("address add {network}.{number}/24 dev {name}"));
        machine.ip(&format!("link set {name} up"));
        machine.ip("link set lo up");
    }
}

fn started(hosts: &[&Machine], words: impl Fn(usize) -> String + Sync) -> Vec<Group> {
    start(hosts, words).into_iter().map(Result::unwrap).collect()
}

/// Has the first rank of each pair ask for a link, all at once. Returns the lanes of every end.
fn open_links(
    hosts: &[&Machine],
    groups: &[Group],
    pairs: &[(usize, usize)],
) -> outrigger_fabric::Result<Vec<usize>> {
    let ends = each(hosts.iter().zip(groups), |(host, group)| host.run(|| Links::of(group)));
    pairs.iter().for_each(|&(from, to)| ends[from].request(to as u32));
    let links = pairs.iter().flat_map(|&(from, to)| [from, to]).map(|rank| ends[rank].next());
    let links: Vec<_> = links.try_collect()?;
    Ok(links.iter().map(|(_, link)| link.stats().lanes.len()).collect())
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_narrowest_range_does_for_the_rendezvous_lanes_and_probes() {
    let [a, b] = machines();
    for machine in [&a, &b] {
        machine.block("tcp dport != 7000-7003", "reject with tcp reset");
    }
    let (hosts, pairs) = ([&a, &b, &a, &b], [(0, 1), (1, 2), (2, 3), (3, 0)]);
    for (words, lanes) in [
        ("OUTRIGGER_ROOT=10.9.0.1 HCCL_RDMA_QPS_PER_CONNECTION=8", Some(8)),
        ("OUTRIGGER_ROOT=10.9.0.1 OUTRIGGER_LANES=auto", None),
        ("MASTER_ADDR=10.9.0.1 MASTER_PORT=7003", Some(1)),
    ] {
        let groups = started(&hosts, |rank| {
            let variable = ["OUTRIGGER_PORT_RANGE", "HCCL_HOST_SOCKET_PORT_RANGE"][rank / 2];
            format!("{variable}=7000,7001-7003 {words}")
        });
        assert!((0..4).all(|rank| (7000..7003).contains(&address(&groups[0], rank).port)));
        let opened = open_links(&hosts, &groups, &pairs).unwrap();
        assert!(lanes.is_none_or(|lanes| opened == [lanes; 8]), "{words}: {opened:?}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn links_that_share_a_source_port_spread_over_the_range() {
    let [a, b] = machines();
    for machine in [&a, &b] {
        machine.block("tcp dport != 7000-7006", "drop");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "0.0.0.0,0.0.0.0=61100,61101\n").unwrap();
    let (hosts, path) = ([&a, &b, &a, &b], file.path().display());
    let groups = started(&hosts, |_| {
        format!(
            "OUTRIGGER_ROOT=10.9.0.1 OUTRIGGER_PORT_RANGE=7000-7006 \
             HCCL_RDMA_QP_PORT_CONFIG_PATH={path}"
        )
    });
    assert_eq!(open_links(&hosts, &groups, &[(0, 1), (1, 2), (2, 3), (3, 0)]).unwrap(), [2; 8]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_range_that_is_too_narrow_is_named() {
    let [a, b] = machines();
    let words = |range| {
        format!(
            "OUTRIGGER_ROOT=10.9.0.1:7000 OUTRIGGER_CONNECT_TIMEOUT=4 OUTRIGGER_PORT_RANGE={range}"
        )
    };
    // The rendezvous has one port that was named, and one that is kept for it.
    for group in start(&[&a, &b], |_| words("7000-7001")) {
        let cause = "no port of OUTRIGGER_PORT_RANGE (7000-7001) is free";
        assert_error(&group.unwrap_err(), ErrorKind::System, cause);
    }
    let groups = started(&[&a, &b], |_| words("7000-7002"));
    let error = open_links(&[&a, &b], &groups, &[(0, 1)]).unwrap_err();
    assert_error(&error, ErrorKind::Connect, "no port of OUTRIGGER_PORT_RANGE (7000-7002) is free");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_pair_connects_if_either_end_can_reach_the_other() {
    for verdict in ["drop", "reject with tcp reset", "reject with icmp type admin-prohibited"] {
        let [a, b] = machines();
        b.block("", verdict);
        let hosts = [&a, &b, &a, &b, &a, &b, &a, &b];
        let groups = started(&hosts, |_| "OUTRIGGER_ROOT=10.9.0.1".into());
        // Ranks that are 3 or 5 apart are no neighbours, so others must pass their requests on.
        let pairs = [(0, 1), (0, 3), (2, 7), (4, 1), (5, 6)];
        assert_eq!(open_links(&hosts, &groups, &pairs).unwrap(), [1; 10], "{verdict}");
        let explain = groups[0].status_query(Some(1), Duration::ZERO);
        let error = a.run(|| block_on(explain(None))).to_string();
        assert_eq!(error.matches("has not made it").count(), 7, "{verdict}: {error}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn pinned_lanes_open_if_either_end_can_reach_the_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "0.0.0.0,0.0.0.0=61100,61101\n").unwrap();
    let words =
        format!("OUTRIGGER_ROOT=10.9.0.1 HCCL_RDMA_QP_PORT_CONFIG_PATH={}", file.path().display());
    let verdicts = ["drop", "reject with tcp reset", "reject with icmp type admin-prohibited"];
    // The range leaves one port for lanes. Each rank asks in turn.
    let cases = itertools::iproduct!(verdicts, ["auto", "7000-7002"], [0, 1]);
    each(cases, |(verdict, range, asker)| {
        let [a, b] = machines();
        b.block("", verdict);
        let hosts = [&a, &b];
        let groups = started(&hosts, |_| format!("{words} OUTRIGGER_PORT_RANGE={range}"));
        let ends = each(hosts.iter().zip(&groups), |(host, group)| host.run(|| Links::of(group)));
        ends[asker].request(1 - asker as u32);
        let ports = ends.iter().map(|end| {
            let lanes = end.next().unwrap().1.stats().lanes;
            Vec::from_iter(lanes.iter().map(|lane| lane.source_port))
        });
        let expected = [[None, None], [Some(61100), Some(61101)]];
        assert_eq!(Vec::from_iter(ports), expected, "{verdict}, {range}, {asker}");
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_pair_that_cannot_connect_either_way_is_told_so() {
    let [a, b] = machines();
    let groups = started(&[&a, &b], |_| "OUTRIGGER_ROOT=10.9.0.1".into());
    for machine in [&a, &b] {
        machine.block("", "reject with tcp reset");
    }
    let error = open_links(&[&a, &b], &groups, &[(0, 1)]).unwrap_err();
    assert_error(&error, ErrorKind::PeerLost, "Connection refused");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn daemons_connect_if_either_can_reach_the_other() {
    for verdict in ["drop", "reject with tcp reset", "reject with icmp type admin-prohibited"] {
        let machines = machines();
        machines[1].block("", verdict);
        let daemons = each(&machines, |machine| {
            machine.run(|| {
                let daemon = Listener::open("[::]:0".parse().unwrap(), settings().into()).unwrap();
                let address = Arc::new(daemon.address(None));
                (connector(&daemon, &address, 0, None), address, daemon)
            })
        });
        let request = |from: usize, to: usize| {
            daemons[from].0.request(&daemons[from].1, &daemons[to].1, None);
        };
        request(0, 1);
        // The other daemon gets the call later.
        thread::sleep(SLOW_CONNECT);
        request(1, 0);
        let peers = each(&daemons, |daemon| outcome(&daemon.0).unwrap().0);
        assert_eq!(peers, [1, 0].map(|end| daemons[end].1.endpoint), "{verdict}");
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn ranks_behind_a_port_mapping_offer_its_outer_address_and_ports() {
    meet_through_a_mapping(7000, "7000-7009");
    meet_through_a_mapping(9000, "7000-7009:9000-9009");
}

/// Ports 7000 to 7009 lead to a container's, from `first_inner` on.
fn meet_through_a_mapping(first_inner: u16, range: &str) {
    let [outside, host, container] = [(); 3].map(|()| Machine::new());
    cable("eth0", "10.9.0", [&outside, &host]);
    cable("inner0", "172.17.0", [&host, &container]);
    container.ip("route add default via 172.17.0.1");
    host.run(|| fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap());
    // As with a proxy, the container sees every client at its gateway's address.
    let ports = (0..10).map(|it| format!("{} : {}", 7000 + it, first_inner + it)).join(", ");
    host.nft(&format!(
        "add table ip nat; add chain ip nat in {{ type nat hook prerouting priority -100; }}; \
         add chain ip nat out {{ type nat hook postrouting priority 100; }}; \
         add rule ip nat in iifname eth0 meta l4proto tcp dnat to 172.17.0.2 : tcp dport map {{ {ports} }}; \
         add rule ip nat out masquerade"
    ));
    // So nothing works but the mapping.
    outside.block("", "drop");
    let hosts = [&container, &outside, &container];
    let groups = started(&hosts, |rank| {
        let inside = ("172.17.0.2 OUTRIGGER_ADDR=10.9.0.2", range);
        let (root, range) = if rank == 1 { ("10.9.0.2", "7000-7009") } else { inside };
        format!("OUTRIGGER_ROOT={root} OUTRIGGER_PORT_RANGE={range} OUTRIGGER_TRANSPORT=tcp")
    });
    assert_eq!(first_addresses(&groups), ["10.9.0.2", "10.9.0.1", "10.9.0.2"]);
    assert_eq!(open_links(&hosts, &groups, &[(1, 0), (2, 1), (0, 2)]).unwrap(), [1; 6]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_that_meet_by_different_networks_connect_by_a_third() {
    for has_default_route in [false, true] {
        let [a, b, c] = [(); 3].map(|()| Machine::new());
        cable("ab", "10.1.0", [&a, &b]);
        cable("ac", "10.2.0", [&a, &c]);
        cable("bc", "10.3.0", [&b, &c]);
        // The first machine forwards nothing, so this turns an error into silence.
        if has_default_route {
            b.ip("route add default via 10.1.0.1");
            c.ip("route add default via 10.2.0.1");
        }
        let hosts = [&a, &b, &c];
        let groups = started(&hosts, |rank| format!("OUTRIGGER_ROOT=10.{}.0.1", rank.max(1)));
        assert_eq!(first_addresses(&groups)[1..], ["10.1.0.2", "10.2.0.2"]);
        assert_eq!(open_links(&hosts, &groups, &[(1, 2), (2, 0)]).unwrap(), [1; 4]);
        if !has_default_route {
            // A network that the operator has ruled out is not used.
            let chosen = |rank| {
                let (network, name) = [(1, "ab,ac"), (1, "ab"), (2, "ac")][rank];
                format!(
                    "OUTRIGGER_ROOT=10.{network}.0.1:7000 OUTRIGGER_ADDR={name} \
                     OUTRIGGER_CONNECT_TIMEOUT=2"
                )
            };
            assert!(start(&hosts, chosen)[1..].iter().all(Result::is_err));
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_connect_across_a_router_in_either_family() {
    let [a, router, b] = [(); 3].map(|()| Machine::new());
    for (machine, name, net) in [(&a, "left", 1), (&b, "right", 2)] {
        cable(name, &format!("10.{net}.0"), [machine, &router]);
        machine.ip(&format!("address add fd0{net}::1/64 dev {name} nodad"));
        router.ip(&format!("address add fd0{net}::2/64 dev {name} nodad"));
        // The router solicits its neighbours from a link-local address, and its own is not ready yet.
        router.ip(&format!("address add fe80::2/64 dev {name} nodad"));
        machine.ip(&format!("route add default via 10.{net}.0.2"));
        machine.ip(&format!("route add default via fd0{net}::2"));
    }
    for file in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        router.run(|| fs::write(format!("/proc/sys/net/{file}"), "1").unwrap());
    }
    for (words, offered) in [
        ("OUTRIGGER_ROOT=10.1.0.1", ["10.1.0.1", "10.2.0.1"]),
        ("OUTRIGGER_ROOT=[fd01::1]:7000", ["fd01::1", "fd02::1"]),
    ] {
        let groups = started(&[&a, &b], |_| words.into());
        assert_eq!(first_addresses(&groups), offered);
        assert_eq!(open_links(&[&a, &b], &groups, &[(0, 1)]).unwrap(), [1; 2]);
    }
    // The first of a rank's addresses has no route, and the others are of both families.
    let offered = ["fd09::9,fd01::1", "10.2.0.1"];
    let words = |rank| format!("OUTRIGGER_ROOT=10.1.0.1 OUTRIGGER_ADDR={}", offered[rank]);
    let groups = started(&[&a, &b], words);
    assert_eq!(open_links(&[&a, &b], &groups, &[(1, 0)]).unwrap(), [1; 2]);
}

#[test]
#[ignore = "needs root and iproute2"]
fn link_local_addresses_will_do() {
    let [a, b, other] = [(); 3].map(|()| Machine::new());
    // This gives the two ends of the next cable different indices, and one of them another way out.
    cable("spare", "10.3.0", [&b, &other]);
    cable("wire", "10.1.0", [&a, &b]);
    for (machine, number) in [&a, &b].into_iter().zip(1..) {
        machine.ip("address flush dev wire");
        machine.ip(&format!("address add fe80::{number}/64 dev wire nodad"));
    }
    let hosts = [&a, &b, &b];
    for offer in ["auto", "wire", "fe80::@%wire"] {
        let groups = started(&hosts, |rank| {
            let offer = offer.replace('@', ["1", "2", "2"][rank]);
            format!(
                "OUTRIGGER_ROOT=[fe80::1%wire]:7000 OUTRIGGER_ADDR={offer} OUTRIGGER_TRANSPORT=tcp"
            )
        });
        assert_eq!(open_links(&hosts, &groups, &[(0, 1), (2, 0), (1, 2)]).unwrap(), [1; 6]);
    }
}
