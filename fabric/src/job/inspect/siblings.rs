//! Lets a rank that has several endpoints appear as one.
//!
//! A process opens another endpoint for communicators whose settings or threads differ, as the MPI
//! library does. Its first endpoint, the *primary*, then names the job and reports for the others.
//! Threads that are ranks of their own have an endpoint each too, and must stay apart.

use std::sync::{Arc, Weak};

use futures::future::join_all;

use super::{ProcessReport, Query};
use crate::endpoint::Member;
use crate::job::Control;
use crate::job::control::Shared;
use crate::lock;

/// The primary for an endpoint whose first communicator has `members`, if one of its process's
/// `others` is that.
pub fn choose_primary<'a>(members: &[Member], others: &'a [Arc<Control>]) -> Option<&'a Control> {
    let is_member = |other: &Arc<Control>| {
        members.iter().any(|member| member.address.endpoint == other.address().endpoint)
    };
    let primaries = others.iter().filter_map(|other| {
        let job = other.shared.inspection.job.get()?;
        job.primary.is_none().then_some((other, job.ranks))
    });
    match Vec::from_iter(primaries)[..] {
        [(only, ranks)] if members.len() <= ranks && !others.iter().any(is_member) => Some(only),
        _ => None,
    }
}

pub fn if_open(endpoint: &Weak<Shared>) -> Option<Arc<Shared>> {
    endpoint.upgrade().filter(|endpoint| !endpoint.tasks.is_cancelled())
}

/// The report of `endpoint`, with those of the endpoints whose primary it is.
pub async fn report(endpoint: &Shared, query: Query) -> Option<ProcessReport> {
    let others = Vec::from_iter(lock(&endpoint.inspection.siblings).iter().filter_map(if_open));
    let query = Query { most_calls: query.most_calls / (others.len() as u32 + 1), ..query };
    let all = [endpoint].into_iter().chain(others.iter().map(|other| &**other));
    let reports = all.map(|it| async move { it.inspection.reporter.get()?(query).await });
    let mut reports = join_all(reports).await.into_iter();
    let mut whole = reports.next()??;
    for (other, part) in others.iter().zip(reports) {
        let Some(mut part) = part else { continue };
        whole.siblings.push(other.identity.address.endpoint);
        for communicator in &mut part.communicators {
            // Members are listed only to find a silent rank, and the asker cannot tell which rank a
            // silent second endpoint belongs to.
            communicator.members.clear();
            for call in communicator.recent.iter_mut().chain(&mut communicator.current) {
                call.age_us = (call.age_us + whole.time_us).saturating_sub(part.time_us);
            }
        }
        part.links.iter_mut().for_each(|link| link.endpoint = whole.siblings.len());
        whole.communicators.extend(part.communicators);
        whole.links.extend(part.links);
        whole.daemon = whole.daemon.or(part.daemon);
    }
    Some(whole)
}
