//! Every duration that a rank or a daemon goes by, with its reason.
//!
//! Users set the first three. Those of lanes and path probes are in `outrigger_core::timing`, since
//! the simulator goes by them too.

use std::time::{Duration, Instant};

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// `OUTRIGGER_TIMEOUT`. It is PyTorch's for NCCL, and outlasts a peer that writes a checkpoint.
pub const DEFAULT_CALL: Duration = ms(600_000);
/// `OUTRIGGER_CONNECT_TIMEOUT`, which covers the spread of a launcher's start times.
pub const DEFAULT_CONNECT: Duration = ms(60_000);
/// `OUTRIGGER_HOST_TIMEOUT`. It outlasts a routing protocol's repair, and names a host within 30 s.
pub const DEFAULT_HOST: Duration = ms(25_000);
const _: () = assert!(DEFAULT_HOST.as_secs() < 30);

// Waiting for work.

/// How long a thread that is doing a call's work polls before it sleeps. That is many wake-ups' worth.
pub const BUSY_POLL: Duration = Duration::from_micros(500);
/// The same between a daemon's calls, and on a host whose offloaded call is small.
pub const BRIEF_POLL: Duration = Duration::from_micros(100);
/// The same for the progress thread, which takes its core from the application.
pub const BACKGROUND_POLL: Duration = Duration::from_micros(50);
/// How long a thread spins for a peer on another core before it yields its own.
pub const SPIN: Duration = Duration::from_micros(30);
/// How long it spins while yields are suspended. A peer that is silent for longer has lost its core.
pub const CONTENDED_SPIN: Duration = Duration::from_micros(200);
/// How long a daemon's worker polls beside a busy thread. Polling uses up its share of the core, and
/// it gets the core back when it wakes only while it has some left.
pub const CONTENDED_WORKER_POLL: Duration = Duration::from_micros(20);
/// A yield that takes this long has run another thread.
pub const SHARED_YIELD: Duration = Duration::from_micros(3);
/// A yield that takes this long has given away a whole time slice.
pub const LOST_SLICE: Duration = ms(1);
/// How long yields are suspended when a busy thread has first taken a slice.
pub const FIRST_SUSPENSION: Duration = LOST_SLICE.saturating_mul(4);
/// The longest suspension, so that trying a yield again costs well under one percent.
pub const LONGEST_SUSPENSION: Duration = ms(1000);
/// The time slice that a waiter asks for beside a busy thread. It is the shortest that Linux takes.
pub const SHORT_TIME_SLICE: Duration = Duration::from_micros(100);
/// The longest futex wait, and so the most that it delays the report of a peer's death.
pub const FUTEX_WAIT: Duration = ms(20);
/// How often the progress thread looks in while callers come and go. To have each caller or peer
/// wake it would cost more than a small collective does.
pub const PROGRESS_TICK: Duration = FUTEX_WAIT;
/// How often it looks in while callers start calls and wait for them at once, and so do not wake it.
/// It is the most by which a call that is then left to the background begins late.
pub const MODERATED_TICK: Duration = BACKGROUND_POLL.saturating_mul(5);
/// How long a frame may lie at the head of a shared link before it is copied out. Nobody here may be
/// waiting behind it, but the peer may be waiting for room.
pub const HEAD_OF_LINE: Duration = ms(10);
/// The pause before daemons try again to agree on staging memory, about one large call.
pub const STAGING_RETRY: Duration = ms(1);
/// The pause after the kernel has had no room for a message or for a descriptor to watch.
pub const RESOURCE_RETRY: Duration = ms(5);
/// What a timer that is due is set to, since zero would stop it.
pub const AT_ONCE: Duration = Duration::from_nanos(1);

// Connecting.

/// How long an address may be silent before the next is tried too, as in RFC 8305.
pub const CONNECT_STAGGER: Duration = ms(250);
/// A listener that has not greeted by then is stopped, busy or another program's.
pub const SLOW_CONNECT: Duration = CONNECT_STAGGER.saturating_mul(2);
/// How long a peer's chosen addresses may be silent before its others are tried, and how long those
/// have. Two lost SYNs must not put a link on a slow management network.
pub const OTHER_NETWORK: Duration = ms(3000);
/// How long a starting rank or daemon that cannot reach a neighbour waits for that one to connect instead.
pub const NEIGHBOUR_START: Duration = ms(5000);
/// How long either side waits for the other's part of the handshake. It allows for lost packets.
pub const HANDSHAKE: Duration = ms(10_000);
/// How long a listener that is full leaves new connections in the kernel's queue.
pub const ACCEPT_RETRY: Duration = ms(100);
/// How often a wait looks at something that cannot wake it, such as a port that is taken.
pub const LIVENESS_CHECK: Duration = ms(100);
/// How much longer than its timeout a rank waits, so that rank 0 can say who is missing.
pub const RENDEZVOUS_VERDICT: Duration = ms(2000);
/// How long start-up goes on after a failure, which may have come just after the others finished.
pub const START_AFTER_FAILURE: Duration = ms(1000);
/// Refused clients cause at most one warning in this long, so that they cannot flood the log.
pub const WARNING_INTERVAL: Duration = ms(10_000);

// A host and its daemon.

/// How long a daemon that is not listening is given to start. Job scripts start both at once.
pub const DAEMON_START: Duration = ms(3000);
/// How long a host waits while the DPU list's names resolve. It must have time left to get a
/// refusal.
pub const LOOKUP_WAIT: Duration = HANDSHAKE.checked_div(3).unwrap();
/// How old the DPU list's addresses may be before a new connection has them looked up again.
pub const LOOKUP_LIFETIME: Duration = ms(10_000);
/// How long a host waits at a full daemon. The job before its own may be just ending.
pub const SESSION_QUEUE: Duration = ms(1000);
/// `--drain-timeout`, which ends well before a service manager turns to SIGKILL.
pub const DEFAULT_DRAIN: Duration = ms(10_000);
/// How often a draining daemon looks for sessions with no call, which it ends. By the first look a
/// host that is making calls has heard of the drain.
pub const DRAIN_CHECK: Duration = ms(200);
/// How long after its last collective a daemon doubts that the others still wait for the next. It is
/// well below any useful `--drain-timeout`.
pub const LATE_VOTE: Duration = ms(100);
/// The least time between a host's tries to reach a daemon that has gone. A restart takes about as long.
pub const DAEMON_RETRY: Duration = ms(250);
/// How long a host whose link to its daemon has failed waits for the daemon's own account. That waits
/// for [`ROOT_CAUSE`], and says more.
pub const DAEMON_CAUSE: Duration = ROOT_CAUSE.saturating_add(ms(250));
/// How long a daemon or its client has to finish a message, or to take one.
pub const SESSION_MESSAGE: Duration = ms(5000);
/// How long a daemon keeps the session of a silent host that has no call with it. It outlasts a
/// switch's restart, and a host that has vanished still gives its place back.
pub const IDLE_SESSION: Duration = ms(600_000);

// Failing and closing.

/// How long a lost link waits for the report of a failure elsewhere, which is often its cause.
pub const ROOT_CAUSE: Duration = ms(500);
/// How long a call that was in flight when a rank was lost may go without moving. A live peer may
/// only be waiting for a core.
pub const LAST_CALL: Duration = DROP_WAIT;
/// The same while it waits for the lost rank itself, whose last frames can only be on the wire.
pub const LAST_FRAMES: Duration = ms(10);
/// A daemon that has not answered a status query by then is named as stopped, or done without.
pub const DAEMON_STATUS: Duration = ms(800);
/// The same for a rank, which may first have to ask its daemon.
pub const RANK_STATUS: Duration = DAEMON_STATUS.saturating_add(ms(400));
/// The same while shrinking, where a rank that is silent is left out for good.
pub const SHRINK_STATUS: Duration = ms(3000);
/// How long a newcomer, a port or another survivor has for one message. Its rank may be as busy as one
/// that is asked for its status.
pub const REGROUP_MESSAGE: Duration = ms(1200);
/// The shortest pause before a rank that is not yet shrinking is asked again. Each question is a
/// connection, and takes a core from the rank that is awaited.
pub const SHRINK_POLL: Duration = ms(4);
/// Once a neighbour cannot be written to, how long its last messages and its close may take. That
/// allows for two retransmissions.
pub const LAST_NOTIFICATIONS: Duration = ms(1000);
/// After this long a status query asks no further ranks, so that a large job still gets its error.
pub const STATUS_QUERY: Duration = RANK_STATUS.saturating_mul(4);
/// How much longer than the timeout a link is given, if only this rank's own turns could open it.
pub const LATE_LINK: Duration = ms(1000);
/// How long a daemon gives its peers to stop touching the memory of a call that has failed.
pub const DAEMON_QUIESCE: Duration = ms(300);
/// The same for a host, which must outwait its daemon.
pub const HOST_QUIESCE: Duration = DAEMON_QUIESCE.saturating_add(LAST_MESSAGE);
/// How often a host looks whether they have, since a NIC's last completion may wake nobody.
pub const QUIESCE_CHECK: Duration = ms(1);
/// How much longer a peer has if other communicators would lose their link to it. It outlasts a
/// QP's first retransmission, which comes after 4.3 s.
pub const SHARED_LINK_QUIESCE: Duration = ms(5000);
/// How long a drop helps the calls that nobody waits for. A failed communicator ends within it.
pub const DROP_WAIT: Duration = HOST_QUIESCE;
/// How often an endpoint that is ending looks whether its calls have stalled for that long.
pub const DROP_CHECK: Duration = DROP_WAIT.checked_div(4).unwrap();
/// How long a last message is given to reach a peer that is running.
pub const LAST_MESSAGE: Duration = ms(100);
/// How long an owner waits for its cancelled tasks. One that takes longer ends by itself.
pub const TASK_EXIT: Duration = ms(150);
/// Departures from communicators that follow each other more closely than this are sent together.
pub const DEPARTURE_DELAY: Duration = ms(5);

// `outrigger status`.

/// When all the command's waits end, from finding the job to its last rank's answer. The other half of
/// the promised 2 s is for a crowded host to start the command and to print.
pub const JOB_STATUS: Duration = ms(1000);
/// How much of that is kept for the rank that asks to say which others were silent.
pub const REPORT_DELIVERY: Duration = ms(200);
/// How long a rank waits for its daemon's part of a report.
pub const DAEMON_REPORT: Duration = ms(400);
/// A rank that had less than this to answer in is not taken for stopped.
pub const RANK_REPORT: Duration = DAEMON_REPORT.saturating_add(ms(100));
const _: () =
    assert!(RANK_REPORT.as_millis() + REPORT_DELIVERY.as_millis() < JOB_STATUS.as_millis());
/// The time between the two reports that give the links' rates. It spans several steps of most jobs.
pub const RATE_SAMPLE: Duration = ms(250);
/// The pause between the answers of `--watch`, in which a person can read one.
pub const WATCH_INTERVAL: Duration = ms(2000);
/// Ranks report at different moments, so only a call that has waited this long has a culprit.
pub const LONG_WAIT: Duration = ms(1000);
/// On average one call in this long is timed from its start, which costs about a thousandth of that.
pub const TIMED_CALL_INTERVAL: Duration = Duration::from_micros(100);

// `outrigger doctor --job`.

/// `--seconds`. It outlasts a QP's first retransmission on each of several rails.
pub const DEFAULT_CHECK: Duration = ms(30_000);
/// A burst that takes this long spans many round trips and time slices, and so gives a fair rate.
pub const TIMED_BURST: Duration = ms(50);
/// How long after a check's deadline its outcome may take to reach another rank.
pub const CHECK_VERDICT: Duration = ms(2000);

// The launcher.

/// How long a daemon that the launcher has started may take to listen, on a loaded machine.
pub const LAUNCHED_DAEMON_START: Duration = DEFAULT_CONNECT;
/// How long the other ranks have, after one has failed, to print their own errors.
pub const FAILURE_REPORT: Duration = ms(5000);
/// How long a process has to clean up between SIGTERM and SIGKILL.
pub const TERM_GRACE: Duration = ms(2000);
/// How long to wait for one that SIGKILL does not end: it is in a driver, or is another user's.
pub const KILL_WAIT: Duration = ms(10_000);
/// How often the launcher lists the processes that remain, since only a child's exit signals it.
pub const EXIT_POLL: Duration = ms(10);

/// The shortest [`backoff`]. A shorter sleep would be mostly the kernel's timer slack.
pub const SHORTEST_BACKOFF: Duration = Duration::from_micros(100);
/// The longest [`backoff`]. Hundreds of waiting ranks on a host must not crowd out the rest.
pub const LONGEST_BACKOFF: Duration = ms(250);

/// The pause between looks at something that has been awaited for `elapsed`. It grows with the wait,
/// so a short wait ends promptly and a long one costs little.
pub fn backoff(elapsed: Duration) -> Duration {
    (elapsed / 8).clamp(SHORTEST_BACKOFF, LONGEST_BACKOFF)
}

/// The pause before a peer that has not answered for `waited` is asked again, and at `least` this long. It
/// grows, so that requests do not pile up for a peer that is stopped.
pub fn retry_pause(least: Duration, waited: Duration) -> Duration {
    least.max(waited / 4)
}

/// How long a host's handshake with its daemon may take. The other ranks are waiting at the rendezvous,
/// and must learn the outcome in time.
pub fn daemon_handshake(connect_timeout: Duration) -> Duration {
    HANDSHAKE.min(connect_timeout / 2)
}

/// [`SHRINK_STATUS`], but short enough for a shrink to outlast several silent ranks in its `timeout`.
pub fn shrink_silence(timeout: Duration) -> Duration {
    SHRINK_STATUS.min(timeout / 4)
}

/// How much of the `time_left` to set up a link one step of a path probe may take.
pub fn probe_step(time_left: Duration) -> Duration {
    time_left / 4
}

/// How long a rank waits for a silent parent's address table before it asks rank 0, which must still
/// have most of the connect timeout.
pub fn parent_silence(connect_timeout: Duration) -> Duration {
    connect_timeout / 8
}

/// How long a starting rank waits for the successor of a daemon that is shutting down. The other ranks
/// must hear of the outcome within the connect timeout.
pub fn daemon_restart(connect_timeout: Duration) -> Duration {
    connect_timeout / 2
}

/// How long a link waits for a free port of the range, which others hold only while they open. The
/// rest of the connect timeout is for telling the peer.
pub fn port_wait(connect_timeout: Duration) -> Duration {
    connect_timeout / 2
}

/// How long calls go without moving before each round of pings. Calls that are only slow cause few.
pub fn ping_interval(host_timeout: Duration) -> Duration {
    host_timeout / 5
}

/// How long a ping may go unacknowledged. The host may have vanished a whole interval before it.
pub fn host_silence(host_timeout: Duration) -> Duration {
    host_timeout - ping_interval(host_timeout)
}

/// How long a daemon's host may be silent before each keepalive probe, within what Linux takes.
pub fn keepalive_interval(host_timeout: Duration) -> Duration {
    ping_interval(host_timeout).clamp(ms(1000), IDLE_SESSION / 4)
}

/// How often a host that has not acknowledged a ping is tried by a new connection. So many tries
/// will not all take a dead path.
pub fn host_check(host_timeout: Duration) -> Duration {
    host_timeout / 25
}

/// A deadline for a wait that has none.
pub fn never() -> Instant {
    Instant::now() + Duration::from_secs(100 * 365 * 24 * 3600)
}
