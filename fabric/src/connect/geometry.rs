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

#[cfg(test)]
mod tests {
    use super::*;

    /// KiB in a segment, and segments in a slice.
    fn chosen(ranks: u64, machines: u64, most_lanes: u32, settings: &Settings) -> (usize, usize) {
        let local = Contact { most_lanes, ..Contact::local(0, settings).unwrap() };
        let place = |rank| Contact { machine: rank % machines, ..local.clone() };
        let geometry = choose_geometry(&(0..ranks).map(place).collect::<Vec<_>>(), settings);
        (geometry.segment_bytes() >> 10, geometry.slice_segments())
    }

    #[test]
    fn geometry_follows_transport_lanes_and_size() {
        let auto = Settings::default();
        assert_eq!(chosen(4, 1, 8, &auto), (64, 4));
        assert_eq!(chosen(4, 2, 1, &auto), (256, 4));
        assert_eq!(chosen(4, 2, 3, &auto), (128, 8));
        assert_eq!(chosen(4, 2, u32::MAX, &auto), (128, 64));
        assert_eq!(chosen(5000, 1, 1, &auto), (128, 4));
        let tcp = Settings { transport: Some(Transport::Tcp), ..Settings::default() };
        assert_eq!(chosen(4, 1, 1, &tcp), (256, 4));
        let small = Settings { segment_bytes: Some(1024), ..Settings::default() };
        assert_eq!(chosen(4, 2, 1, &small), (1, 4));
        assert_eq!(chosen(65, 2, 1, &small), (2, 4));
    }
}
