use outrigger::{Operation as Inner, ReduceOp};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A call without its data.
#[pyclass(frozen, module = "outrigger._native")]
pub struct Operation(pub Inner);

#[pymethods]
impl Operation {
    /// `rank` is the root or the peer. `inputs` and `outputs` are the counts of an uneven call.
    #[new]
    #[pyo3(signature = (name, op = "sum", *, rank = 0, tag = 0, inputs = vec![], outputs = vec![]))]
    fn new(
        name: &str,
        op: &str,
        rank: i64,
        tag: i64,
        inputs: Vec<usize>,
        outputs: Vec<usize>,
    ) -> PyResult<Self> {
        let unknown = |what: String| PyValueError::new_err(format!("there is no {what}"));
        let op = ReduceOp::from_name(op).ok_or_else(|| unknown(format!("operator {op}")))?;
        let rank = rank.try_into().map_err(|_| unknown(format!("rank {rank}")))?;
        Ok(Self(match name {
            "allreduce" => Inner::allreduce(op),
            "reduce" => Inner::reduce(op, rank),
            "broadcast" => Inner::broadcast(rank),
            "barrier" => Inner::barrier(),
            "allgather" => Inner::allgather(),
            "allgatherv" => Inner::allgatherv(&outputs),
            "reduce_scatter" => Inner::reduce_scatter(op),
            "reduce_scatterv" => Inner::reduce_scatterv(&inputs, op),
            "alltoall" => Inner::alltoall(),
            "alltoallv" => Inner::alltoallv(&inputs, &outputs),
            "gather" => Inner::gather(rank),
            "gatherv" => Inner::gatherv(&outputs, rank),
            "scatter" => Inner::scatter(rank),
            "scatterv" => Inner::scatterv(&inputs, rank),
            "send" => Inner::send(rank, tag.cast_unsigned()),
            "receive" => Inner::receive(rank, tag.cast_unsigned()),
            "receive_any" => Inner::receive_any(tag.cast_unsigned()),
            _ => return Err(unknown(format!("collective {name}"))),
        }))
    }
}
