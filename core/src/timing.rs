//! Every duration of the transports and of path probing, each with its reason.
//!
//! Nothing in this crate reads a clock. Its callers pass the time in, as [`Nanos`].

/// A duration in nanoseconds, or a time as nanoseconds since any fixed moment.
pub type Nanos = u64;

const MICROSECOND: Nanos = 1000;
const MILLISECOND: Nanos = 1000 * MICROSECOND;
const SECOND: Nanos = 1000 * MILLISECOND;

/// The least time after which Linux sends a lost TCP segment again.
const TCP_MIN_RTO: Nanos = 200 * MILLISECOND;
/// The time after which TCP sends a lost SYN again.
const TCP_SYN_RTO: Nanos = SECOND;

// Opening and closing a link.

/// How long a new lane may take to carry its first packet. The peer has just answered by another
/// path, and by now TCP has sent its SYN four times and a QP its test packet three times.
pub const LANE_OPEN_TIMEOUT: Nanos = 10 * TCP_SYN_RTO;
/// The first pause between looks at a QP's test packet, which is about a round trip.
pub const TEST_PACKET_POLL_MIN: Nanos = 50 * MICROSECOND;
/// The pause doubles up to this, so that waiting for a dead path costs little CPU.
pub const TEST_PACKET_POLL_MAX: Nanos = 10 * MILLISECOND;
/// How long the list of RDMA devices is reused. Reading it takes hundreds of files a port, and the
/// links of a job open at about the same time. It is short because ports go up and down.
pub const DEVICE_LIST_LIFETIME: Nanos = 2 * SECOND;
/// How often a closing TCP link asks whether its last bytes are acknowledged. No event tells.
pub const DRAIN_POLL_PERIOD: Nanos = MILLISECOND;

// Sending.

/// A lane's rate is averaged over about this much of its busy time, so that one retransmission
/// timeout does not dominate it for long.
pub const RATE_AVERAGING_TIME: Nanos = TCP_MIN_RTO;
/// A lane that is passed over for this long is assumed to be twice as fast as it was measured, so
/// that one whose path has recovered is tried again.
pub const IDLE_LANE_RETRY: Nanos = 5 * RATE_AVERAGING_TIME;
/// How long the first verbs link in line waits for staging before the pool grows past its limit.
/// No working peer takes this long, so the pool must be held by frames for peers that have stopped.
pub const STAGING_WAIT: Nanos = 50 * MILLISECOND;

// Failover.

/// How often lanes that have something outstanding are checked for stalls.
pub const STALL_CHECK_PERIOD: Nanos = TCP_MIN_RTO / 2;
/// How long a lane may be silent while another answers. It outlasts the repair of a lost packet.
pub const STALL_TIMEOUT: Nanos = 2 * TCP_MIN_RTO + STALL_CHECK_PERIOD;
/// How long an attempt to reopen a TCP connection lasts. The next attempt has another destination
/// port, and so perhaps another path, which is better than waiting for a second SYN.
pub const REOPEN_TIMEOUT: Nanos = TCP_SYN_RTO / 2;
/// The pause between such attempts doubles up to this, so that a dead path costs little.
pub const REOPEN_BACKOFF_MAX: Nanos = 16 * REOPEN_TIMEOUT;
/// How long a QP that was given up rests before it is pinged. It keeps its path, so trying again at
/// once would only find the same fault.
pub const PING_DELAY: Nanos = 4 * STALL_TIMEOUT;
/// How long a QP that was stopped may take to give its last completions. A NIC needs far less, but
/// Soft-RoCE may never say that they have all come.
pub const QP_DRAIN_TIMEOUT: Nanos = STALL_CHECK_PERIOD;
/// How long a link waits for its goodbyes to be acknowledged, or for the rest of the peer's. That is
/// the frames in flight and a round trip, and is spent in full for each peer that has died.
pub const GOODBYE_TIMEOUT: Nanos = 5 * MILLISECOND;
/// How often a QP is looked at during these two waits, which is about how long a NIC needs.
pub const QP_POLL_PERIOD: Nanos = 50 * MICROSECOND;
/// A QP that cannot find its peer holds the worker up for a second. The next attempt on that device
/// waits this many times as long as the last one took, however many links have a lane there.
pub const FAILED_CONNECT_PAUSE_FACTOR: u32 = 30;
/// How long a link that has lost one direction waits for frames and statuses that may be on their
/// way. It leaves the peer time for a failover of its own.
pub const CUT_OFF_GRACE: Nanos = 4 * STALL_TIMEOUT;

// The trials of a path probe.

/// A burst that takes longer than this has met a dead path.
pub const BURST_TIMEOUT: Nanos = 5 * TCP_MIN_RTO;
/// How long a probe's first bytes may take. That includes connecting, with one SYN lost.
pub const FIRST_PING_TIMEOUT: Nanos = 2 * TCP_SYN_RTO;
/// How long a ping is waited for once others have arrived. It is less than TCP takes to send a lost
/// one again, which would look like a long queue.
pub const PING_TIMEOUT: Nanos = TCP_MIN_RTO / 2;
/// The least queueing delay that a burst should cause, since it has to outlast a time slice.
pub const SHORTEST_QUEUE: Nanos = 4 * MILLISECOND;
/// A burst grows until its last byte takes this long to arrive.
pub const SHORTEST_BURST: Nanos = 2 * SHORTEST_QUEUE;
/// A slow host makes any burst last, so one that builds too short a queue grows on up to this.
pub const LONG_BURST: Nanos = 10 * SHORTEST_QUEUE;
/// A burst that takes longer shrinks, or the pings behind it would time out.
pub const LONGEST_BURST: Nanos = PING_TIMEOUT;
/// How long the rate of a path is measured for, which is enough for several bursts.
pub const RATE_PROBE_TIME: Nanos = 5 * LONGEST_BURST / 2;
/// How far a host may reorder the arrivals of different TCP flows. Each receive queue has its own
/// interrupt, which a NIC may put off for about this long.
pub const TCP_JITTER: Nanos = 250 * MICROSECOND;
/// The same for QPs, which a NIC serves in turn and not in the order of their doorbells.
pub const VERBS_JITTER: Nanos = 10 * MICROSECOND;
/// How long a verbs probe spins before it sleeps. Waking takes longer than a fast path's queue lasts.
pub const VERBS_PROBE_SPIN: Nanos = 200 * MICROSECOND;

// Scheduling probes.

/// The most that a link which is opening spends on probing one direction. It leaves time for trials
/// after a lost SYN.
pub const AUTO_PROBE_TIME: Nanos = 3 * TCP_SYN_RTO;
/// How long a link waits until both its ends may probe, which is about as long as one probe takes.
pub const PROBE_PERMIT_TIMEOUT: Nanos = 5 * AUTO_PROBE_TIME / 3;
/// The least pause between two tries for a permit. It is drawn from up to four times this, so that
/// links which compete do not keep colliding.
pub const PROBE_PERMIT_RETRY: Nanos = 20 * MILLISECOND;
/// A permit expires at this age. No probe takes as long unless one of its ends is not being driven.
pub const PROBE_PERMIT_LIFETIME: Nanos = 5 * AUTO_PROBE_TIME;
