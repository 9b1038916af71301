//! Broadcast, which is always in place.

use core::convert::identity;

use super::Chunk::Output;
use super::Size::Of;
use super::builder::Builder;
use super::pattern::Tree;

/// The root deals a chunk to each rail. Each rail passes its chunk down the tree of groups, and
/// shares it inside each group.
///
/// On one host a dealt chunk does not land, so that its receiver does the copying. Then in the
/// direct algorithm every rank copies the same number of bytes, the root too.
pub fn down(b: &mut Builder, tree: Tree) {
    let grid = b.grid;
    let rail = grid.seat;
    b.schedule.parts = grid.rails;
    if rail < grid.rails {
        if let Some(parent) = tree.parent(grid) {
            b.accept(grid.peer(parent), rail);
        } else if grid.me == grid.root {
            for (rail, mate) in (1..grid.rails).zip(grid.mates()) {
                let lands = grid.is_remote(mate).then_some(rail);
                b.send_landing(mate, Output(rail), Of(Output(rail)), lands);
            }
        } else {
            b.receive_output(grid.root, rail, grid.is_remote(grid.root));
        }
        // The last child has the most below it.
        tree.children(grid).rev().for_each(|child| b.deliver(grid.peer(child), rail));
    }
    b.share(0..grid.rails, identity);
}
