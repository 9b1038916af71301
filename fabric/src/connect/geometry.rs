//! How a job cuts up its chunks.

use outrigger_core::link::Geometry;

use super::EndpointAddress;

/// A segment has room for this much from every rank.
const BYTES_PER_RANK: usize = 16;

/// The largest segment that is chosen by default. It has room for the most ranks that there can be.
const LINK_SEGMENT_BYTES: usize = BYTES_PER_RANK * outrigger_core::MAX_RANKS as usize;

/// One slice from every rank, in a call that needs no slots. Ranks wait for each other after each slice,
/// which is costly on busy cores. But other communicators wait during it, and may have it copied out of
/// their way.
const ZERO_COPY_SLICES_BYTES: usize = 8 << 20;

/// The geometry of a communicator among `addresses`. It depends only on what all of them share.
pub fn choose_geometry<'a>(
    addresses: impl ExactSizeIterator<Item = &'a EndpointAddress>,
) -> Geometry {
    let (ranks, mut lanes, mut chosen) = (addresses.len(), u32::MAX, None::<u32>);
    let (mut machine, mut all_shm) = (None, true);
    for address @ EndpointAddress { node, .. } in addresses {
        all_shm &= address.may_map() && *machine.get_or_insert(node.machine) == node.machine;
        // No link may have a shorter slice than its communicators have.
        lanes = lanes.min(node.most_lanes);
        chosen = chosen.into_iter().chain(node.segment_bytes).min();
    }
    let (segment_bytes, slice_segments) = match slice_segments(lanes) {
        // Small enough for a slice to stay in cache between its writer and its reader. More ranks
        // need the slack of a longer one, since each waits for the slowest of its peers.
        _ if all_shm && ranks == 2 => (64 << 10, 1),
        _ if all_shm => (64 << 10, LEAST_SLICE_SEGMENTS),
        LEAST_SLICE_SEGMENTS => (256 << 10, LEAST_SLICE_SEGMENTS),
        segments => (128 << 10, segments),
    };
    let wanted = chosen.unwrap_or(segment_bytes) as usize;
    geometry(wanted.max(BYTES_PER_RANK * ranks), slice_segments)
}

/// The segment of a communicator on one host in a call that needs no slots, unless a setting has chosen.
/// A shared-memory link carries the longest segment that there is, whatever its geometry.
pub fn zero_copy_segment_bytes<'a>(
    mut addresses: impl ExactSizeIterator<Item = &'a EndpointAddress>,
    geometry: Geometry,
) -> Option<u64> {
    let segments = addresses.len().next_power_of_two().max(2) * geometry.slice_segments();
    let bytes = (ZERO_COPY_SLICES_BYTES / segments).max(LINK_SEGMENT_BYTES) as u64;
    addresses.all(|it| it.node.segment_bytes.is_none()).then_some(bytes)
}

/// The geometry of a link, which can carry the frames of any communicator that has both its ends.
pub fn link_geometry(one: &EndpointAddress, other: &EndpointAddress) -> Geometry {
    let chosen = one.node.segment_bytes.max(other.node.segment_bytes).unwrap_or(0) as usize;
    let lanes = one.node.most_lanes.min(other.node.most_lanes);
    geometry(chosen.max(LINK_SEGMENT_BYTES), slice_segments(lanes))
}

const LEAST_SLICE_SEGMENTS: u32 = 4;

/// Two segments a lane keep every lane busy.
fn slice_segments(lanes: u32) -> u32 {
    (2 * lanes.min(Geometry::MAX_SLICE_SEGMENTS / 2).next_power_of_two()).max(LEAST_SLICE_SEGMENTS)
}

fn geometry(segment_bytes: usize, slice_segments: u32) -> Geometry {
    let (least, most) = Geometry::SEGMENT_BYTES.into_inner();
    let segment_bytes = segment_bytes.clamp(least as usize, most as usize).next_power_of_two();
    Geometry::new(segment_bytes as u32, slice_segments).expect("both are powers of two in range")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connect::Node;
    use crate::link::Transport;
    use crate::settings::Settings;

    /// KiB in a segment, and segments in a slice.
    fn chosen(ranks: u64, machines: u64, most_lanes: u32, settings: &Settings) -> (usize, usize) {
        let local = EndpointAddress::local(0, settings).unwrap();
        let node = |rank| Node { machine: rank % machines, most_lanes, ..local.node.clone() };
        let geometry =
            choose_geometry(Vec::from_iter((0..ranks).map(|it| local.on(node(it)))).iter());
        (geometry.segment_bytes() >> 10, geometry.slice_segments())
    }

    #[test]
    fn geometry_follows_transport_lanes_and_size() {
        let auto = Settings::default();
        assert_eq!(chosen(2, 1, 8, &auto), (64, 1));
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

    #[test]
    fn zero_copy_segments_shrink_with_the_ranks_and_give_way_to_a_setting() {
        let kib = |ranks, segment_bytes| {
            let settings = Settings { segment_bytes, ..Settings::default() };
            let address = EndpointAddress::local(0, &settings).unwrap();
            let all = std::iter::repeat_n(&address, ranks);
            zero_copy_segment_bytes(all.clone(), choose_geometry(all)).map(|it| it >> 10)
        };
        let by_default = [2, 3, 4, 8, 1000].map(|ranks| kib(ranks, None).unwrap());
        assert_eq!(by_default, [4096, 512, 512, 256, 256]);
        assert_eq!(kib(2, Some(1024)), None);
    }
}
