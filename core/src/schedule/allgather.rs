//! Allgather and allgatherv.

use super::Chunk::{Input, Output, Scratch};
use super::Size::Of;
use super::builder::{BLOCK, Builder, blocks};
use super::pattern::{Hops, doubling};

/// Each rank gives its block to its group. The block then hops from group to group through the ranks
/// that serve its seat, and each of them shares it, so it enters every group once.
pub fn forward(b: &mut Builder, hops: Hops) {
    let grid = b.grid;
    b.copy(Input(0), Output(grid.me), Of(Input(0)));
    for layer in grid.layers() {
        b.share(grid.seats(grid.group, layer), |seat| grid.mate(seat));
        for distance in 1..grid.groups {
            let hop = hops.ending_at(distance);
            let (leaving, arriving) = (grid.behind(distance - hop), grid.behind(distance));
            if let Some(seat) = grid.my_seat_in(&grid.seats(leaving, layer)) {
                b.deliver(grid.rank(grid.ahead(hop), seat), grid.rank(leaving, seat));
            }
            if let Some(seat) = grid.my_seat_in(&grid.seats(arriving, layer)) {
                b.accept(grid.rank(grid.behind(hop), seat), grid.rank(arriving, seat));
            }
            b.share(grid.seats(arriving, layer), |seat| grid.rank(arriving, seat));
        }
    }
}

/// Each leader collects its group's blocks in scratch. In each round it sends all that it has to the
/// leader behind and appends as much from the one ahead, at doubling distances. Then it gives the
/// whole to its group.
pub fn bruck(b: &mut Builder) {
    let grid = b.grid;
    b.schedule.packed_blocks = grid.ranks;
    if grid.seat > 0 {
        b.send(grid.mate(0), Input(0), BLOCK);
        b.receive(grid.mate(0), Scratch(0), blocks(grid.ranks));
        return b.unpack_output();
    }
    b.copy(Input(0), Scratch(0), BLOCK);
    (1..grid.size).for_each(|seat| b.receive(grid.mate(seat), Scratch(seat), BLOCK));
    for distance in doubling(grid.groups) {
        let (count, ahead) = (distance.min(grid.groups - distance), grid.ahead(distance));
        b.send(grid.peer(grid.behind(distance)), Scratch(0), blocks(grid.span(grid.group, count)));
        let end = Scratch(grid.span(grid.group, distance));
        b.receive(grid.peer(ahead), end, blocks(grid.span(ahead, count)));
    }
    grid.mates().for_each(|mate| b.send(mate, Scratch(0), blocks(grid.ranks)));
    b.unpack_output();
}
