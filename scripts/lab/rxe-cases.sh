# shellcheck shell=bash
# What the verbs stage checks, a function a case. The guests of rxe.sh must be running, with
# `outrigger`, `dpu_server`, the link tests (`links`) and the C programs in $LAB/bin.

# Small segments make small messages take many frames, which is all that emulation has time for.
SMALL="OUTRIGGER_SEGMENT_SIZE=16K HCCL_MULTI_QP_THRESHOLD=1"
ALL_COLLECTIVES=allreduce$(printf ',%s' reduce broadcast barrier sendrecv {allgather,reduce_scatter,alltoall,gather,scatter}{,v})
NO_SRQ=LD_PRELOAD=/run/lab/bin/no-srq.so
# In an offloaded job the hosts also talk to each other, to line up. Captures leave that port out.
BARRIER_PORT=60000
OFFLOAD="HCCL_RDMA_QP_PORT_CONFIG_PATH=barrier.cfg XCCL_TEAM_DPU_ENABLE=1 XCCL_TEAM_DPU_SERVER_HOSTNAME"

fail() {
    echo "FAILED: $*" >&2
    tail -n 20 "$LAB"/{rank,daemon}?.{out,err} >&2 2>/dev/null || true
    exit 1
}

# start_program GUESTS VARIABLES COMMAND: starts one rank for each word of GUESTS. In VARIABLES, @
# stands for the rank's guest.
start_program() {
    local guests rank place id=$SRANDOM
    read -ra guests <<<"$1"
    rm -f "$LAB"/rank*.*
    for rank in "${!guests[@]}"; do
        place="RANK=$rank WORLD_SIZE=${#guests[@]} MASTER_ADDR=10.77.0.1 MASTER_PORT=29500"
        # The first rank of a host takes rxe0, whose cable is the one that is captured.
        place+=" OUTRIGGER_JOB_ID=$id LOCAL_RANK=0"
        start "rank$rank" "${guests[rank]}" "exec env $place ${2//@/${guests[rank]}} $3"
    done
}

# start_ranks GUESTS VARIABLES ARGUMENTS: the same for `outrigger perf`.
start_ranks() {
    start_program "$1" "$2" "outrigger perf $3 --transport ${TRANSPORT:-verbs} --json"
}

# finish_ranks WHAT: every rank that was started must succeed.
finish_ranks() {
    local job
    for job in "$LAB"/rank*.sh; do
        finish "$(basename "$job" .sh)" || fail "$1"
    done
}

# perf GUESTS VARIABLES ARGUMENTS: runs a job that must succeed, with nothing wrong.
perf() {
    local offloaded=false
    [[ $3 != *--dpu* ]] || offloaded=true
    start_ranks "$@"
    finish_ranks "perf $3"
    rows ".wrong == 0 and .offloaded == $offloaded and (.offloaded or .transport == \"verbs\")"
}

# rows CONDITION: rank 0 printed rows, and each meets the condition.
rows() {
    jq -es "length > 0 and all($1)" "$LAB/rank0.out" >/dev/null || fail "not every row has $1"
}

# fails_with JOB PATTERN: the job fails with one line, which matches.
fails_with() {
    local status=0
    finish "$1" || status=$?
    ((status == 1)) || fail "$1 ended with status $status"
    [[ $(wc -l <"$LAB/$1.err") == 1 && $(<"$LAB/$1.err") =~ $2 ]] || fail "$1 did not say just /$2/"
}

# start_daemon JOB GUEST ADDRESS PORT: unless it is running. Other daemons reach it at ADDRESS.
start_daemon() {
    local settings="OUTRIGGER_TRANSPORT=verbs HCCL_RDMA_QP_PORT_CONFIG_PATH=daemon-ports"
    if [[ ! -e $LAB/$1.pid || -e $LAB/$1.status ]]; then
        start "$1" "$2" "exec env $settings $SMALL OUTRIGGER_ADDR=$3 dpu_server --port $4"
    fi
}

need_daemons() {
    write_port_file daemon-ports 62100
    printf "%s=$BARRIER_PORT\n" 10.77.0.1,10.77.0.2 10.77.0.2,10.77.0.1 >"$LAB/barrier.cfg"
    start_daemon daemon1 1 10.77.0.1 13337
    start_daemon daemon2 2 10.77.0.2 13337
    await -s "$LAB/daemon1.out"
    await -s "$LAB/daemon2.out"
}

# write_port_file DIRECTORY FIRST: three ports from guest 1 and two from guest 2, for each family.
write_port_file() {
    mkdir -p "$LAB/$1"
    cat >"$LAB/$1/MultiQpSrcPort.cfg" <<PORTS
10.77.0.1,10.77.0.2=$2,$(($2 + 1)),49152
10.77.0.2,10.77.0.1=$(($2 + 2)),65535
fd77::1,fd77::2=$(($2 + 3)),$(($2 + 4)),$(($2 + 5))
fd77::2,fd77::1=$(($2 + 6)),$(($2 + 7))
PORTS
}

begin_capture() {
    capture_from=$(stat -c %s "$LAB/wire.pcap")
}

# captured [FILTER]: for each source of RoCEv2 packets since begin_capture, ADDRESS.PORT and bytes.
captured() {
    { head -c 24 "$LAB/wire.pcap" && tail -c "+$((capture_from + 1))" "$LAB/wire.pcap"; } |
        tcpdump -qtnr - "udp dst port 4791 and not src port $BARRIER_PORT ${1:+and $1}" 2>/dev/null |
        awk '{ bytes[$2] += $NF } END { for (source in bytes) print source, bytes[source] }' | sort
}

captured_bytes() {
    captured "$1" | awk '{ total += $2 } END { print total + 0 }'
}

# data_came_from SOURCE...: each sent a segment or more, and no other sent anything.
data_came_from() {
    local seen expected
    seen=$(captured | awk '{ print $1 ($2 > 16384 ? "" : " with no data") }')
    expected=$(printf '%s\n' "$@" | sort)
    [[ $seen == "$expected" ]] || fail "expected data from" "$@" "and saw" "$(captured)"
}

# link_tests FILTERS_ON_1 FILTERS_ON_2 [VARIABLES]
link_tests() {
    local guest
    for guest in 1 2; do
        start "links$guest" "$guest" "exec env ${3:-} links --ignored ${!guest}"
    done
    for guest in 1 2; do
        finish "links$guest" || true
        grep -E 'ok\. [1-9][0-9]* passed' "$LAB/links$guest.out" ||
            fail "$(cat "$LAB/links$guest".{out,err})"
    done
}

links_conform() {
    link_tests "verbs::one_lane verbs::promises" "verbs::two_devices verbs::windows"
}

links_outlive_a_dead_path() {
    link_tests verbs::failover verbs::failover
}

links_share_a_context() {
    link_tests "verbs::sharing --skip stopped" verbs::sharing::a_stopped
}

links_need_no_shared_receive_queue() {
    local failover=verbs::failover::a_dead_path
    link_tests "$failover verbs::no_srq" "$failover verbs::sharing::a_stopped" "$NO_SRQ"
    perf "1 2" "$SMALL $NO_SRQ" "allreduce --sizes 8,300K --iters 1 --memory private"
}

memory_is_bounded_at_1024_ranks() {
    link_tests "verbs::footprint --nocapture" verbs::footprint
    grep -o 'footprint: .*' "$LAB/links1.out"
}

allreduce_between_hosts() {
    begin_capture
    perf "1 2" NCCL_IB_TC=106 "allreduce --sizes 8,1K,1M --iters 1"
    (($(captured_bytes 'ip[1] & 0xfc = 104') > 1 << 20)) || fail "NCCL_IB_TC is not on the wire"
    perf "1 2" "$SMALL" "allreduce --sizes 8,1K,300K --iters 1 --memory private"
}

lanes_spread_over_devices_of_unequal_mtu() {
    local count="cat /sys/class/infiniband/rxe1/ports/1/hw_counters/rcvd_pkts" before
    before=$(on 1 "$count")
    perf "1 2" "$SMALL OUTRIGGER_DEVICES=rxe0,rxe1 HCCL_RDMA_QPS_PER_CONNECTION=4" \
        "allreduce --sizes 256K --iters 1"
    rows '.lanes == 4'
    (($(on 1 "$count") > before + 64)) || fail "the second device carried no data"
}

hosts_send_from_their_ports() {
    local job="allreduce --sizes 256K --iters 4" settings
    settings="$SMALL HCCL_RDMA_QP_PORT_CONFIG_PATH=host-ports"
    write_port_file host-ports 61100
    begin_capture
    perf "1 2" "$settings" "$job"
    data_came_from 10.77.0.1.{61100,61101,49152} 10.77.0.2.{61102,65535}
    begin_capture
    perf "1 2" "$settings MASTER_ADDR=fd77::1" "$job"
    data_came_from fd77::1.{61103,61104,61105} fd77::2.{61106,61107}
}

status_shows_lanes_and_source_ports() {
    local link='[.ranks[0, 1].links[0] | .transport == "verbs" and .lanes[0].sent_bytes > 0] | all'
    local deadline=$((SECONDS + 60)) rank
    write_port_file host-ports 61100
    start_ranks "1 2" "$SMALL HCCL_RDMA_QP_PORT_CONFIG_PATH=host-ports" \
        "allreduce --sizes 64K --iters 1000000"
    await -s "$LAB/rank0.pid"
    until on 1 "outrigger status $(<"$LAB/rank0.pid") --json" >"$LAB/status.json" 2>/dev/null &&
        jq -e "$link" "$LAB/status.json" >/dev/null; do
        ((SECONDS < deadline)) || fail "the status shows no link: $(<"$LAB/status.json")"
    done
    jq -e '[.ranks[].links[0].lanes | map(.source_port) | unique] ==
        [[49152, 61100, 61101], [61102, 65535]]' "$LAB/status.json" >/dev/null ||
        fail "the status has other source ports: $(<"$LAB/status.json")"
    kill_job rank0 1
    for rank in 0 1; do
        ! finish "rank$rank" || fail "rank $rank outlived the job"
    done
}

# drop_midway GUEST PORT: the guest drops what comes from the port, in the middle of its first segment.
drop_midway() {
    on "$1" "nft 'table inet cut { chain in {
        type filter hook input priority 0; udp sport $2 quota over 12 kbytes drop; }; }'"
}

a_port_is_dropped_mid_collective() {
    write_port_file host-ports 61100
    drop_midway 2 61101
    perf "1 2" "$SMALL HCCL_RDMA_QP_PORT_CONFIG_PATH=host-ports" "allreduce --sizes 1M --iters 1"
    on 2 "nft delete table inet cut"
    grep -q 'source port 61101 is out of use' "$LAB/rank0.err" || fail "no warning names the port"
}

# Guest 1's even and odd source ports take two slow paths. Guest 2's all take one.
ports_are_found_by_probing() {
    local job="env WORLD_SIZE=2 MASTER_ADDR=10.77.0.1 OUTRIGGER_JOB_ID=probe"
    job+=" outrigger paths probe --out probed"
    on 1 "tc -batch - <<END
qdisc add dev eth0 root handle 1: htb
$(for odd in 0 1; do
        echo "class add dev eth0 parent 1: classid 1:1$odd htb rate 12mbit quantum 9000"
        echo "filter add dev eth0 parent 1: u32 match ip dport 4791 0xffff match ip sport $odd 1 flowid 1:1$odd"
    done)
END"
    start rank0 1 "RANK=0 $job --ports 61100-61115 --seconds 200 --traffic 16M --json"
    start rank1 2 "RANK=1 $job"
    finish rank0 || fail "the probe"
    finish rank1 || fail "the probe"
    rows '.transport == "verbs" and (.conclusion == "paths") == (.source == "10.77.0.1")'
    grep -Eq '^10.77.0.1,10.77.0.2=.{4}([02468],.{4}[13579]|[13579],.{4}[02468])$' \
        "$LAB/probed/MultiQpSrcPort.cfg" || fail "the file lacks an even and an odd port"
    perf "1 2" "$SMALL OUTRIGGER_LANES=auto" "allreduce --sizes 64K --iters 1 -v"
    rows '[.links[0].lanes[].source_port % 2] | unique == [0, 1]'
    on 1 "tc qdisc del dev eth0 root"
}

every_collective_on_hosts() {
    perf "1 2 2" "$SMALL ${1:-}" "$ALL_COLLECTIVES --sizes 24,150K --iters 1 ${1:+--dpu}"
    jq -es 'map(.collective) | unique | length == 15' "$LAB/rank0.out" >/dev/null || fail "a collective is missing"
}

an_alltoall_of_16_ranks() {
    local ones="1 1 1 1 1 1 1 1"
    perf "$ones ${ones//1/2}" "$SMALL" "alltoall --sizes 256K --iters 1 --memory private -v"
    rows '.links | length == 15'
}

daemons_send_from_their_ports() {
    local job="allreduce --dpu --sizes 256K,8 --iters 4"
    need_daemons
    start_daemon daemon3 1 fd77::1 13338
    start_daemon daemon4 2 fd77::2 13338
    begin_capture
    perf "1 2" "$SMALL $OFFLOAD=10.77.0.@" "$job"
    data_came_from 10.77.0.1.{62100,62101,49152} 10.77.0.2.{62102,65535}
    await -s "$LAB/daemon3.out"
    await -s "$LAB/daemon4.out"
    begin_capture
    perf "1 2" "$SMALL $OFFLOAD=fd77::@ XCCL_TEAM_DPU_SERVER_PORT=13338" "$job --memory private"
    data_came_from fd77::1.{62103,62104,62105} fd77::2.{62106,62107}
}

# Both ranks use guest 2's daemon, so the cable carries only what passes between it and rank 0.
a_daemon_reads_and_writes_its_host() {
    local opcode='udp[8]' host='src 10.77.0.1' daemon='src 10.77.0.2' size=$((512 << 10))
    need_daemons
    begin_capture
    # With the hosts' usual file, the link to the daemon would use the port that captures leave out.
    perf "1 2" "$OFFLOAD=10.77.0.2 HCCL_RDMA_QP_PORT_CONFIG_PATH=daemon-ports" "allreduce --dpu --sizes $size --iters 1"
    # Opcodes 6 to 11 are RDMA writes, and 13 to 16 answer an RDMA read.
    (($(captured_bytes "$host and $opcode >= 13 and $opcode <= 16") >= size)) ||
        fail "the daemon did not read the input"
    (($(captured_bytes "$daemon and $opcode >= 6 and $opcode <= 11") >= size)) ||
        fail "the daemon did not write the result"
    (($(captured_bytes "$host and $opcode <= 11") < size / 8)) || fail "the host sent data itself"
}

ordinary_memory_is_offloaded_without_a_copy() {
    local to_dpu='[.links[] | select(.to | startswith("DPU worker"))][0]' job="--dpu --memory private --iters 1 -v"
    need_daemons
    perf "1 2" "$SMALL $OFFLOAD=10.77.0.@" "$ALL_COLLECTIVES --sizes 200K $job"
    # A descriptor, and a frame with the tables of uneven blocks.
    rows "($to_dpu | .work_requests) <= 2"
    rows "$to_dpu | .copied_bytes < 300"
    perf "1 2" "$SMALL $OFFLOAD=10.77.0.@ prlimit --memlock=14000000 setpriv --bounding-set=-ipc_lock" \
        "allreduce --sizes 3500K $job"
    rows "$to_dpu | .copied_bytes >= 3584000"
}

large_ordinary_buffers_cross_hosts_without_a_copy() {
    local job="--memory private --iters 1 -v"
    perf "1 2" "" "allreduce,allgather,alltoallv,sendrecv --sizes 4M $job"
    rows '.links[0].copied_bytes < 1000'
    perf "1 2" "$SMALL prlimit --memlock=8000000 setpriv --bounding-set=-ipc_lock" "broadcast --sizes 2M $job"
    rows '.links[0].copied_bytes >= 2097152'
}

every_collective_offloaded() {
    need_daemons
    every_collective_on_hosts "$OFFLOAD=10.77.0.@"
}

# c_test GUESTS TEST: runs one of the C tests on the hosts, and then offloaded.
c_test() {
    local variables
    need_daemons
    for variables in HCCL_RDMA_QPS_PER_CONNECTION=2 "$OFFLOAD=10.77.0.@"; do
        start_program "$1" "$SMALL OUTRIGGER_TRANSPORT=verbs $variables" "c-tests $2"
        finish_ranks "the C test $2, with '$variables'"
    done
}

c_programs_use_registered_memory_in_place() {
    c_test "1 2" rdma
}

a_rank_receives_from_any_other() {
    c_test "1 2 2" any_source
}

communicators_share_links() {
    local settings="$SMALL OUTRIGGER_TRANSPORT=verbs OUTRIGGER_OFFLOAD_THRESHOLD=0"
    start_program "1 2" "$settings" "communicators 200 20 1100"
    finish_ranks "many communicators"
    need_daemons
    start_program "1 2" "$settings $OFFLOAD=10.77.0.@" "communicators 10 3 50"
    finish_ranks "many offloaded communicators"
}

# The example checks its own sums, and that no thread has run.
a_program_needs_no_thread() {
    local variables
    need_daemons
    for variables in OUTRIGGER_LANES=auto "$OFFLOAD=10.77.0.@"; do
        start_program "1 2" "$SMALL OUTRIGGER_TRANSPORT=verbs $variables" own_loop
        finish_ranks "own_loop, with '$variables'"
    done
}

a_port_between_daemons_is_dropped() {
    need_daemons
    drop_midway 2 62101
    perf "1 2" "$SMALL $OFFLOAD=10.77.0.@" "allreduce --dpu --sizes 1M --iters 1"
    on 2 "nft delete table inet cut"
    grep -q 'source port 62101 is out of use' "$LAB/daemon1.err" || fail "no warning names the port"
}

# start_endless_job VARIABLES [ARGUMENT]: returns once three ranks are deep in their collectives.
start_endless_job() {
    local deadline=$((SECONDS + RXE_JOB_SECONDS))
    begin_capture
    start_ranks "1 1 2" "$SMALL $1" "allreduce --sizes 64K --iters 1000000 ${2:-}"
    until (($(captured_bytes udp) > 1 << 20)); do
        ((SECONDS < deadline)) || fail "the job moves no data"
        sleep 0.5
    done
}

a_killed_rank_is_named() {
    start_endless_job ""
    kill_job rank2 2
    fails_with rank0 'rank 2'
    fails_with rank1 'rank 2'
}

a_cut_link_is_named_with_its_lane() {
    local rank
    start_endless_job "OUTRIGGER_TIMEOUT=8 HCCL_RDMA_QPS_PER_CONNECTION=2"
    on 2 "nft 'table inet cut { chain in {
        type filter hook input priority 0; ip saddr 10.77.0.1 udp dport 4791 drop; }; }'"
    for rank in 0 1 2; do
        finish "rank$rank" && fail "rank $rank outlived the loss of every lane"
        tail -n 1 "$LAB/rank$rank.err" | grep -E 'rank [0-2].* lane [01]' ||
            fail "rank $rank names no peer and lane"
    done
    on 2 "nft delete table inet cut"
}

a_killed_daemon_is_named() {
    need_daemons
    start_endless_job "$OFFLOAD=10.77.0.@" --dpu
    kill_job daemon2 2
    fails_with rank2 '10\.77\.0\.2:13337'
    fails_with rank0 '10\.77\.0\.2:13337|(DPU|daemon).* rank 2'
    fails_with rank1 '10\.77\.0\.2:13337|(DPU|daemon).* rank 2'
}

# await_calls GUEST: its daemon completes ten more calls.
await_calls() {
    local status="outrigger dpus status 10.77.0.$1 --json" calls='.dpus[0].totals.completed_calls' before
    before=$(on "$1" "$status" | jq "$calls")
    for _ in {1..60}; do
        (($(on "$1" "$status" | jq "$calls") < before + 10)) || return 0
        [[ ! -e $LAB/rank0.status ]] || break
    done
    fail "the daemon of guest $1 runs no calls"
}

a_daemon_restarts_under_a_job() {
    need_daemons
    start_program "1 2" "$SMALL OUTRIGGER_TRANSPORT=verbs OUTRIGGER_OFFLOAD_THRESHOLD=0 $OFFLOAD=10.77.0.@" \
        "c-tests restart"
    await_calls 2
    signal_job daemon2 2 TERM
    finish daemon2 || fail "the daemon did not drain"
    need_daemons
    await_calls 2
    touch "$LAB/ranks.stop"
    finish_ranks "a job whose daemon restarts"
}

# both_fail_with VARIABLES PATTERN
both_fail_with() {
    start_ranks "1 2" "$1" "allreduce --sizes 8"
    fails_with rank0 "$2"
    fails_with rank1 "$2"
}

set_up_faults_are_one_line() {
    both_fail_with OUTRIGGER_DEVICES=mlx5_9 'no RDMA device mlx5_9:1; this host has rxe0:1, rxe1:1'
    both_fail_with "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock" \
        'needs [0-9]+ KiB .* limit is 64 KiB; .*ulimit -l'
}

# An empty file in the library's place stands for a machine that lacks it.
hide_library() {
    mkdir -p "$LAB/no-library"
    : >"$LAB/no-library/libibverbs.so.1"
}

it_starts_without_libibverbs() {
    hide_library
    both_fail_with LD_LIBRARY_PATH=no-library 'libibverbs.so.1 is not installed'
}

# auto_picks TRANSPORTS VARIABLES: rank 0 has one peer in its own guest and one in the other.
auto_picks() {
    TRANSPORT=auto start_ranks "1 1 2" "$2" "allreduce --sizes 8 --iters 1"
    finish_ranks "ranks that choose their own transports"
    rows ".wrong == 0 and .transport == \"$1\""
}

auto_prefers_verbs_and_warns_when_it_cannot() {
    auto_picks shm+verbs ""
    hide_library
    auto_picks shm+tcp LD_LIBRARY_PATH=no-library
    grep -q 'using TCP although.*libibverbs' "$LAB/rank0.err" || fail "no warning gives the reason"
}

auto_falls_back_when_one_end_cannot_set_up() {
    auto_picks shm+tcp "prlimit --memlock=\$((@ == 2 ? 65536 : 1 << 30)) setpriv --bounding-set=-ipc_lock"
    (($(grep -c 'using TCP to .* locked memory' "$LAB/rank2.err") == 1)) || fail "no single warning"
}

# takes_device VARIABLES DEVICE: a job's data arrives there, and nothing at the other device.
takes_device() {
    local count="cat /sys/class/infiniband/rxe[01]/ports/1/hw_counters/rcvd_pkts" before after
    mapfile -t before < <(on 2 "$count")
    perf "1 2" "$1" "allreduce --sizes 64K --iters 1"
    mapfile -t after < <(on 2 "$count")
    ((after[$2] > before[$2] + 10 && after[1 - $2] == before[1 - $2])) ||
        fail "with $1, the devices' packets went from ${before[*]} to ${after[*]}"
}

ranks_take_their_own_devices() {
    takes_device LOCAL_RANK=0 0
    takes_device LOCAL_RANK=1 1
    takes_device "LOCAL_RANK=1 OUTRIGGER_ADDR=10.77.0.@" 0
    write_port_file own-ports 62300
    takes_device "LOCAL_RANK=1 HCCL_RDMA_QP_PORT_CONFIG_PATH=own-ports" 0
    takes_device NCCL_IB_HCA=^rxe0 1
}

a_port_that_is_down_is_left_out_until_it_is_up() {
    local rails=OUTRIGGER_DEVICES=rxe0,rxe1
    on 2 "ip link set eth1 down"
    takes_device "$rails" 0
    grep -q 'rxe1:1.* is out of use.*its port is down' "$LAB/rank1.err" || fail "no warning names the port"
    start daemon9 2 "exec env OUTRIGGER_DEVICES=rxe1 OUTRIGGER_ADDR=10.77.0.2 dpu_server --port 13339"
    await -s "$LAB/daemon9.out"
    on 2 "ip link set eth1 up && ip address replace fd78::2/64 dev eth1 nodad && sleep 3"
    perf 1 "XCCL_TEAM_DPU_ENABLE=1 XCCL_TEAM_DPU_SERVER_HOSTNAME=10.77.0.2 XCCL_TEAM_DPU_SERVER_PORT=13339" \
        "allreduce --dpu --sizes 64K --iters 1"
    kill_job daemon9 2
}

a_running_job_takes_up_a_rail_that_was_down() {
    local count="cat /sys/class/infiniband/rxe1/ports/1/hw_counters/rcvd_pkts" before rank deadline
    on 2 "ip link set eth1 down && ip address del 10.78.0.2/24 dev eth1"
    start_endless_job OUTRIGGER_DEVICES=rxe0,rxe1
    before=$(on 2 "$count") deadline=$((SECONDS + RXE_JOB_SECONDS))
    on 2 "ip link set eth1 up && ip address add 10.78.0.2/24 dev eth1 &&
        ip address replace fd78::2/64 dev eth1 nodad"
    until (($(on 2 "$count") > before + 200)); do
        ((SECONDS < deadline)) || fail "the second rail carries no data"
        sleep 1
    done
    kill_job rank2 2
    for rank in 0 1; do
        finish "rank$rank" && fail "rank $rank outlived its peer"
        tail -n 1 "$LAB/rank$rank.err" | grep -q 'rank 2' || fail "rank $rank failed by itself"
    done
}

doctor_lists_devices_and_gids() {
    local report
    report=$(on 1 "outrigger doctor") || true
    [[ $report == *rxe0*10.77.0.1*rxe1* ]] || fail "doctor said: $report"
    [[ $report == *"is active"* ]] || fail "doctor found no active port: $report"
    report=$(on 1 "OUTRIGGER_DEVICES=none outrigger doctor") || true
    [[ $report == *rxe0*"is left out"* && $report != *"is active"* ]] || fail "doctor said: $report"
}

export RXE_CASES=(
    links_conform
    links_outlive_a_dead_path
    links_share_a_context
    links_need_no_shared_receive_queue
    memory_is_bounded_at_1024_ranks
    allreduce_between_hosts
    lanes_spread_over_devices_of_unequal_mtu
    ranks_take_their_own_devices
    a_port_that_is_down_is_left_out_until_it_is_up
    a_running_job_takes_up_a_rail_that_was_down
    hosts_send_from_their_ports
    status_shows_lanes_and_source_ports
    a_port_is_dropped_mid_collective
    ports_are_found_by_probing
    every_collective_on_hosts
    an_alltoall_of_16_ranks
    daemons_send_from_their_ports
    a_daemon_reads_and_writes_its_host
    ordinary_memory_is_offloaded_without_a_copy
    large_ordinary_buffers_cross_hosts_without_a_copy
    every_collective_offloaded
    c_programs_use_registered_memory_in_place
    a_rank_receives_from_any_other
    communicators_share_links
    a_program_needs_no_thread
    a_port_between_daemons_is_dropped
    a_killed_rank_is_named
    a_cut_link_is_named_with_its_lane
    a_killed_daemon_is_named
    a_daemon_restarts_under_a_job
    set_up_faults_are_one_line
    it_starts_without_libibverbs
    auto_prefers_verbs_and_warns_when_it_cannot
    auto_falls_back_when_one_end_cannot_set_up
    doctor_lists_devices_and_gids
)
