//! How a job cuts up its chunks.

use outrigger_core::link::Geometry;

use super::Contact;
use crate::link::Transport;
use crate::settings::Settings;

/// A segment has room for this much from every rank.
const BYTES_PER_RANK: usize = 16;

/// The geometry for links between `contacts`. It depends only on what all of them share.
pub fn choose_geometry(contacts: &[Contact], settings: &Settings) -> Geometry {
    let all_shm = contacts.iter().all(|contact| {
        contact.machine == contacts[0].machine
            && matches!(contact.transport, None | Some(Transport::Shm))
    });
    let lanes = contacts.iter().map(|contact| contact.most_lanes).max().unwrap_or(1);
    let (segment_bytes, slice_segments) = match lanes {
        // Small enough for a slice to stay in cache between its writer and its reader.
        _ if all_shm => (64 << 10, 4),
        ..=2 => (256 << 10, 4),
        // Two segments a lane keep every lane busy.
        _ => (128 << 10, 2 * lanes.min(Geometry::MAX_SLICE_SEGMENTS / 2).next_power_of_two()),
    };
    let (least, most) = Geometry::SEGMENT_BYTES.into_inner();
    let wanted = settings.segment_bytes.unwrap_or(segment_bytes) as usize;
    let segment_bytes = wanted.max(BYTES_PER_RANK * contacts.len());
    let segment_bytes = segment_bytes.clamp(least as usize, most as usize).next_power_of_two();
    Geometry::new(segment_bytes as u32, slice_segments).expect("both are powers of two in range")
}
