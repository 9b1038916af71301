//! Barrier.
//!
//! Every step names the same empty chunk, which keeps the engine from moving a send ahead of the
//! receives before it.

use super::Chunk::Output;
use super::Size::Of;
use super::builder::Builder;
use super::pattern::doubling;
use crate::Rank;

/// Every rank tells all others that it has entered, and waits for all.
pub fn flat(b: &mut Builder) {
    b.grid.mates().for_each(|mate| signal(b, mate));
    b.grid.mates().rev().for_each(|mate| wait(b, mate));
}

/// Each leader waits for its group. It then signals ahead and waits from behind at doubling
/// distances, which doubles the groups that it knows to have entered, and releases its group.
pub fn dissemination(b: &mut Builder) {
    let grid = b.grid;
    if grid.seat > 0 {
        signal(b, grid.mate(0));
        return wait(b, grid.mate(0));
    }
    grid.mates().for_each(|mate| wait(b, mate));
    for distance in doubling(grid.groups) {
        signal(b, grid.peer(grid.ahead(distance)));
        wait(b, grid.peer(grid.behind(distance)));
    }
    grid.mates().for_each(|mate| signal(b, mate));
}

fn signal(b: &mut Builder, to: Rank) {
    b.send(to, Output(0), Of(Output(0)));
}

fn wait(b: &mut Builder, from: Rank) {
    b.receive_output(from, 0, false);
}
