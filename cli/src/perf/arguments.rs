//! The command line.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use outrigger::{DataType, Error, ErrorKind, ReduceOp, Result};
use outrigger_core::call::Collective;
use outrigger_core::config::parse_size;

use super::layout::is_in_place;
use crate::launch;

const METHOD_AND_FIELDS: &str = "\
Method:
  For each call, every rank rewrites its input, passes a barrier, times the call, passes another
  barrier and checks its output bit for bit. The barriers run on the hosts. Allreduce, reduce and
  broadcast are in place. A fifth as many calls come first to warm up. Afterwards as many again
  read the CPU clock, and a fifth as many the counters.

Fields:
  collective, ranks, dtype, op
                       What ran
  bytes                The size, as in nccl-tests, rounded to whole elements and blocks
  transport, lanes, offloaded
                       How it ran, on rank 0
  time_us              The median over the calls of the slowest rank's time
  step_us              The same for writing the input, the call, and reading the result
  algbw_gb_s           The bytes over the time
  busbw_gb_s           That times nccl-tests' factor
  host_cpu_us          The mean CPU time of all a rank's threads in a call, on the rank that used
                       most
  wrong                Wrong elements. Any makes the exit status 1

Fields with --verbose:
  links                Each link's work_requests, doorbells, completions, copied_bytes and lanes,
                       for one call
  startup_us           The time from the last rank's asking to connect until all are ready
  peak_resident_bytes  Rank 0's largest resident set

Fields with --overlap:
  pure_us              A background call that is waited for at once
  sleeping_us, busy_us
                       One that is waited for after sleeping or computing for pure_us
  sleeping_overlap_percent, busy_overlap_percent
                       OSU's formula: 100 - 100 * (total - compute) / pure. A sleep overshoots, so
                       short calls score high";

#[derive(clap::Args)]
#[command(after_help = METHOD_AND_FIELDS)]
pub struct Arguments {
    /// The call to time, or several with commas between
    #[arg(value_name = "COLLECTIVE", required = true, num_args = 1, value_delimiter = ',')]
    #[arg(value_parser = collective())]
    pub collectives: Vec<Collective>,
    /// Start this many ranks here, instead of being one rank of a launcher's job
    #[arg(short = 'n', value_name = "N", value_parser = launch::rank_count())]
    pub ranks: Option<u32>,
    /// Offload every size; with -n, also start a daemon for each rank
    #[arg(long)]
    pub dpu: bool,
    /// Bytes in a rank's larger buffer, with K, M or G
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,64,1K,8K,64K,256K,1M,4M,16M,64M")]
    sizes: Vec<u64>,
    /// The element type
    #[arg(long, default_value = "f32", value_parser = one_of(DataType::ALL, DataType::name))]
    pub dtype: DataType,
    /// The operator of a reduction
    #[arg(long, default_value = "sum", value_parser = one_of(ReduceOp::ALL, ReduceOp::name))]
    pub op: ReduceOp,
    /// Timed calls for each size [default: fewer for larger sizes]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    iters: Option<u32>,
    /// What carries the data [default: OUTRIGGER_TRANSPORT, or auto]
    #[arg(long, value_parser = ["auto", "shm", "tcp", "verbs"])]
    pub transport: Option<String>,
    /// Where the buffers come from
    #[arg(long, default_value = "pool")]
    pub memory: Memory,
    /// Also measure how much of a background call hides behind compute
    #[arg(long)]
    pub overlap: bool,
    /// Also show what rank 0's links and lanes did in each call
    #[arg(short, long)]
    pub verbose: bool,
    /// Print one JSON object for each size
    #[arg(long)]
    pub json: bool,
    /// Makes this one of the ranks that `-n` started, and says where its error goes.
    #[arg(long, hide = true)]
    pub complain_to: Option<PathBuf>,
}

impl Arguments {
    /// Refuses what no number of ranks could run.
    pub fn check(&self) -> Result<()> {
        let refuse = |cause: String| Err(Error::new(ErrorKind::InvalidArgument, cause));
        if !self.op.accepts(self.dtype) {
            return refuse(format!("--op {} is not defined on --dtype {}", self.op, self.dtype));
        }
        let memory_bytes = u128::from(outrigger_fabric::memory::total_memory());
        let ranks_here = u128::from(self.ranks.unwrap_or(1));
        let too_large = |&collective: &Collective| {
            let buffers = ranks_here * if is_in_place(collective) { 1 } else { 2 };
            self.sizes(collective).iter().find(|&&size| u128::from(size) * buffers > memory_bytes)
        };
        match self.collectives.iter().find_map(too_large) {
            Some(size) => refuse(format!(
                "--sizes: the buffers for {size} bytes do not fit in this machine's {} MiB",
                memory_bytes >> 20
            )),
            None => Ok(()),
        }
    }

    pub fn sizes(&self, collective: Collective) -> &[u64] {
        if collective == Collective::Barrier { &[0] } else { &self.sizes }
    }

    /// The number of timed calls. By default each size takes a fraction of a second.
    pub fn iterations(&self, bytes: usize, ranks: usize) -> usize {
        let for_two_ranks = ((128 << 20) / bytes.max(1)).min(2000);
        self.iters.map_or((for_two_ranks / ranks.div_ceil(2)).max(3), |iters| iters as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    /// The library's registered pool
    Pool,
    /// The ordinary heap
    Private,
}

/// `Send` stands for `sendrecv`: a send to the next rank, and a receive from the one before.
pub fn name_of(collective: Collective) -> &'static str {
    if collective.is_tagged() { "sendrecv" } else { collective.name() }
}

fn collective() -> impl TypedValueParser<Value = Collective> {
    let collectives = Collective::ALL.iter().filter(|it| !it.is_tagged());
    let sendrecv = PossibleValue::new("sendrecv").aliases(["send", "receive"]);
    PossibleValuesParser::new(collectives.map(|it| it.name().into()).chain([sendrecv]))
        .map(|name| Collective::from_name(&name).unwrap_or(Collective::Send))
}

fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&value| name(value))).try_map(move |text| {
        all.iter().copied().find(|&value| name(value) == text).ok_or("no such value")
    })
}
