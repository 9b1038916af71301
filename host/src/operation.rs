use outrigger_core::call::Collective;
use outrigger_core::reduce::ReduceOp;

use crate::Blocks;

/// A call without its data, for [`Communicator::start`](crate::Communicator::start) and its kin.
/// Each means what the [`Communicator`](crate::Communicator) method of the same name does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    pub(crate) collective: Collective,
    pub(crate) op: ReduceOp,
    /// The root, or the peer of a transfer.
    pub(crate) root: usize,
    pub(crate) tag: u64,
    /// Whether it is a receive with no peer.
    pub(crate) is_from_any: bool,
    /// Of the input, then of the output.
    pub(crate) blocks: [Option<Blocks>; 2],
}

impl Operation {
    /// For the C library, which learns the collective only at run time.
    #[doc(hidden)]
    #[inline]
    pub const fn new(collective: Collective, op: ReduceOp, root: usize) -> Self {
        Self { collective, op, root, tag: 0, is_from_any: false, blocks: [None, None] }
    }

    #[inline]
    const fn moving(collective: Collective, root: usize) -> Self {
        Self::new(collective, ReduceOp::Sum, root)
    }

    /// Gives the blocks of the input and the output to an uneven call from [`Operation::new`].
    #[doc(hidden)]
    pub fn set_blocks(&mut self, blocks: [Option<Blocks>; 2]) {
        self.blocks = blocks;
    }

    fn with_input(mut self, blocks: impl Into<Blocks>) -> Self {
        self.blocks[0] = Some(blocks.into());
        self
    }

    fn with_output(mut self, blocks: impl Into<Blocks>) -> Self {
        self.blocks[1] = Some(blocks.into());
        self
    }

    /// An allreduce.
    #[inline]
    pub const fn allreduce(op: ReduceOp) -> Self {
        Self::new(Collective::Allreduce, op, 0)
    }

    /// A reduce to `root`.
    pub const fn reduce(op: ReduceOp, root: usize) -> Self {
        Self::new(Collective::Reduce, op, root)
    }

    /// A broadcast from `root`.
    pub const fn broadcast(root: usize) -> Self {
        Self::moving(Collective::Broadcast, root)
    }

    /// A barrier. Its data is `()`.
    pub const fn barrier() -> Self {
        Self::moving(Collective::Barrier, 0)
    }

    /// An allgather.
    pub const fn allgather() -> Self {
        Self::moving(Collective::Allgather, 0)
    }

    /// An allgather into uneven blocks.
    pub fn allgatherv(output: impl Into<Blocks>) -> Self {
        Self::moving(Collective::Allgatherv, 0).with_output(output)
    }

    /// A reduce-scatter.
    pub const fn reduce_scatter(op: ReduceOp) -> Self {
        Self::new(Collective::ReduceScatter, op, 0)
    }

    /// A reduce-scatter of uneven blocks.
    pub fn reduce_scatterv(input: impl Into<Blocks>, op: ReduceOp) -> Self {
        Self::new(Collective::ReduceScatterv, op, 0).with_input(input)
    }

    /// An all-to-all.
    pub const fn alltoall() -> Self {
        Self::moving(Collective::Alltoall, 0)
    }

    /// An all-to-all of uneven blocks.
    pub fn alltoallv(input: impl Into<Blocks>, output: impl Into<Blocks>) -> Self {
        Self::moving(Collective::Alltoallv, 0).with_input(input).with_output(output)
    }

    /// A gather to `root`.
    pub const fn gather(root: usize) -> Self {
        Self::moving(Collective::Gather, root)
    }

    /// A gather into uneven blocks at `root`.
    pub fn gatherv(output: impl Into<Blocks>, root: usize) -> Self {
        Self::moving(Collective::Gatherv, root).with_output(output)
    }

    /// A scatter from `root`.
    pub const fn scatter(root: usize) -> Self {
        Self::moving(Collective::Scatter, root)
    }

    /// A scatter of uneven blocks from `root`.
    pub fn scatterv(input: impl Into<Blocks>, root: usize) -> Self {
        Self::moving(Collective::Scatterv, root).with_input(input)
    }

    /// A send to the rank `to`.
    #[inline]
    pub fn send(to: usize, tag: u64) -> Self {
        Self { tag, ..Self::moving(Collective::Send, to) }
    }

    /// A receive from the rank `from`.
    #[inline]
    pub fn receive(from: usize, tag: u64) -> Self {
        Self { tag, ..Self::moving(Collective::Receive, from) }
    }

    /// A receive from any rank. [`Request::source`](crate::Request::source) tells which it was.
    #[inline]
    pub fn receive_any(tag: u64) -> Self {
        Self { is_from_any: true, ..Self::receive(0, tag) }
    }
}
