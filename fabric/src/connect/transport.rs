//! Picks the kind of link between two processes.

use std::sync::{Arc, Once};

use futures::future::BoxFuture;

use super::{EndpointAddress, Node};
use crate::link::verbs::{self, Availability};
use crate::link::{DrivenLink, LinkSpec, Transport};
use crate::settings::{interface_addresses, slow_management_interface};
use crate::{ControlConnection, Error, ErrorKind, Result, paths};

/// Sets up the best link that both ends can use. Both run this at once on their connection.
///
/// It is for ends with no switch between them, such as a host and its DPU, so it probes no paths.
/// The future is boxed, or every crate that awaits it would compile all the transports' set-ups again.
#[inline(never)]
pub fn establish<'a>(
    connection: &'a mut ControlConnection,
    spec: &'a LinkSpec,
    theirs: &'a EndpointAddress,
    ours: &'a EndpointAddress,
) -> BoxFuture<'a, Result<Box<dyn DrivenLink>>> {
    Box::pin(establish_without_probes(connection, spec, theirs, ours))
}

async fn establish_without_probes(
    connection: &mut ControlConnection,
    spec: &LinkSpec,
    theirs: &EndpointAddress,
    ours: &EndpointAddress,
) -> Result<Box<dyn DrivenLink>> {
    let mut spec = spec.clone();
    let settings = Arc::make_mut(&mut spec.settings);
    settings.lanes.auto = false;
    if ours.is_local_to(theirs) {
        settings.port_range.unmap();
    }
    let link = establish_with_probes(connection, &spec, theirs, ours).await?;
    if link.transport() == Transport::Tcp && !ours.is_local_to(theirs) {
        let all = interface_addresses().unwrap_or_default();
        if let Some(slow) = slow_management_interface(&all, connection.local.ip()) {
            tracing::warn!(
                "data for {} crosses {slow}, which is for management; name the DPU by the address \
                 of a sub-function",
                theirs.node.name
            );
        }
    }
    Ok(link)
}

/// The same for ends that may have several paths between them.
pub(super) async fn establish_with_probes(
    connection: &mut ControlConnection,
    spec: &LinkSpec,
    theirs: &EndpointAddress,
    ours: &EndpointAddress,
) -> Result<Box<dyn DrivenLink>> {
    let is_forced = ours.node.transport.or(theirs.node.transport).is_some();
    let transport = choose_and_warn(spec, theirs, ours)?;
    if is_forced || transport != Transport::Verbs {
        return paths::establish(connection, spec, transport).await;
    }
    match paths::try_verbs(connection, spec).await {
        Ok(link) => return Ok(link),
        Err(error) => {
            let error = connection.restart_setup(error).await?;
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!("using TCP to {}, since RDMA failed: {error}", theirs.node.name);
            });
        }
    }
    paths::establish(connection, spec, Transport::Tcp).await
}

/// [Chooses](choose) the transport, and warns once if that leaves an RDMA device unused. Both ends
/// choose from the same addresses, so an error need not be sent to the peer.
pub fn choose_and_warn(
    spec: &LinkSpec,
    EndpointAddress { node: theirs, .. }: &EndpointAddress,
    EndpointAddress { node: ours, .. }: &EndpointAddress,
) -> Result<Transport> {
    let transport = choose(ours, theirs)?;
    if transport == Transport::Tcp && ours.transport.or(theirs.transport).is_none() {
        warn_of_unused_rdma(spec, theirs);
    }
    Ok(transport)
}

/// The transport that either end forces, or else shared memory, then verbs, then TCP.
pub(crate) fn choose(a: &Node, b: &Node) -> Result<Transport> {
    let same_machine = a.machine == b.machine;
    let lacks_rdma = [a, b].into_iter().find(|end| !end.has_rdma);
    let impossible = |why: String| Err(Error::new(ErrorKind::Config, why));
    match (a.transport.or(b.transport), b.transport, lacks_rdma) {
        (Some(one), Some(other), _) if one != other => impossible(format!(
            "OUTRIGGER_TRANSPORT is {one} on {} and {other} on {}",
            a.name, b.name
        )),
        (Some(Transport::Shm), ..) if !same_machine => impossible(format!(
            "OUTRIGGER_TRANSPORT is shm, but {} and {} are different machines or network namespaces",
            a.name, b.name
        )),
        (Some(Transport::Verbs), _, Some(end)) => impossible(format!(
            "OUTRIGGER_TRANSPORT is verbs, but {} has no usable RDMA device",
            end.name
        )),
        (Some(forced), ..) => Ok(forced),
        (None, ..) if same_machine && !a.lacks_shm && !b.lacks_shm => Ok(Transport::Shm),
        (None, _, None) => Ok(Transport::Verbs),
        (None, _, Some(_)) => Ok(Transport::Tcp),
    }
}

fn warn_of_unused_rdma(spec: &LinkSpec, theirs: &Node) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let why = match verbs::availability(&spec.settings) {
            Availability::NoDevice => return,
            Availability::Usable => format!("{} has no usable RDMA device", theirs.name),
            Availability::Unusable(why) => why,
        };
        tracing::warn!("using TCP although this machine has an RDMA device: {why}");
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Settings;

    fn end(machine: u64, has_rdma: bool, transport: Option<Transport>) -> Node {
        let local = EndpointAddress::local(0, &Settings::default()).unwrap();
        Node { machine, has_rdma, transport, ..local.node }
    }

    #[test]
    fn both_ends_choose_alike() {
        use Transport::{Shm, Tcp, Verbs};
        let cases = [
            (end(0, true, None), end(0, true, None), Some(Shm)),
            (end(0, true, None), end(1, true, None), Some(Verbs)),
            (end(0, true, None), end(1, false, None), Some(Tcp)),
            (end(0, true, Some(Tcp)), end(0, true, None), Some(Tcp)),
            (end(0, true, Some(Verbs)), end(0, true, None), Some(Verbs)),
            (end(0, true, Some(Verbs)), end(1, false, None), None),
            (end(0, true, Some(Shm)), end(1, true, None), None),
            (end(0, true, Some(Shm)), end(0, true, Some(Tcp)), None),
        ];
        for (a, b, expected) in cases {
            assert_eq!([choose(&a, &b).ok(), choose(&b, &a).ok()], [expected; 2], "{a:?} {b:?}");
        }
    }
}
