//! Allreduce.

use super::Builder;
use super::Chunk::{Input, Output};
use super::Operand::{Local, Peer};

/// Every rank sends its input to all and folds all inputs in rank order.
pub fn flat(b: &mut Builder) {
    b.others().for_each(|peer| b.send(peer, Input(0)));
    b.fold_all(Input(0), Output(0));
}

/// Rank `j` folds chunk `j` of all inputs in rank order and writes the result to all.
pub fn direct(b: &mut Builder) {
    b.schedule.parts = b.ranks;
    b.others().for_each(|peer| b.send(peer, Input(peer)));
    b.fold_all(Input(b.me), Output(b.me));
    b.others().for_each(|peer| b.deliver(peer, b.me));
    b.others().rev().for_each(|peer| b.accept(peer, peer));
}

/// Partners at doubling distances swap partial results. Ranks past the largest power of two hand
/// their input to a partner first and get the result from it.
pub fn recursive_doubling(b: &mut Builder) {
    let (me, core) = (b.me, 1 << b.ranks.ilog2());
    if me >= core {
        b.send(me - core, Input(0));
        return b.accept(me - core, 0);
    }
    let extra = Some(me + core).filter(|&extra| extra < b.ranks);
    let mut sum = Input(0);
    if let Some(extra) = extra {
        b.fold([Local(sum), Peer(extra)], Output(0), false);
        sum = Output(0);
    }
    for round in 0..core.ilog2() {
        let peer = me ^ (1 << round);
        b.send(peer, sum);
        let operands = if me < peer { [Local(sum), Peer(peer)] } else { [Peer(peer), Local(sum)] };
        b.fold(operands, Output(0), 2 << round == core);
        sum = Output(0);
    }
    extra.into_iter().for_each(|extra| b.deliver(extra, 0));
}

/// Each chunk goes round the ring once to be reduced and once more to be shared.
pub fn ring(b: &mut Builder) {
    let (me, n) = (b.me, b.ranks);
    let behind = |distance| (me + n - distance) % n;
    let (previous, next) = (behind(1), behind(n - 1));
    b.schedule.parts = n;
    b.send(next, Input(previous));
    for distance in 2..=n {
        let part = behind(distance);
        b.fold([Peer(previous), Local(Input(part))], Output(part), distance == n);
        if distance < n {
            b.send(next, Output(part));
        }
    }
    for distance in 1..n {
        b.deliver(next, behind(distance - 1));
        b.accept(previous, behind(distance));
    }
}
