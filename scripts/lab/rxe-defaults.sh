# shellcheck shell=bash
# More cases for the verbs stage: results stay right, and healthy jobs succeed, with no option set.
# Source it after rxe-cases.sh. The ranks are in rxe-defaults.c.

# start_case GUESTS VARIABLES CASE
start_case() {
    start_program "$1" "$SMALL OUTRIGGER_TRANSPORT=verbs OUTRIGGER_OFFLOAD_THRESHOLD=0 $2" "defaults $3"
}

# reached STEP RANK...: waits for the ranks, unless one has ended.
reached() {
    local rank
    for rank in "${@:2}"; do
        await -e "$LAB/rank$rank.$1" -o -e "$LAB/rank$rank.status"
        [[ -e $LAB/rank$rank.$1 ]] || fail "rank $rank ended before it was $1"
    done
}

# signal_job JOB GUEST SIGNAL
signal_job() {
    on "$2" "kill -$3 $(<"$LAB/$1.pid")"
}

averages_do_not_overflow() {
    local variables
    need_daemons
    for variables in "" "$OFFLOAD=10.77.0.@"; do
        start_case "1 2" "$variables" averages
        finish_ranks "averages, with '$variables'"
    done
}

# stop_daemon_in CASE RANK...: rank 0's daemon is stopped until those ranks have failed.
stop_daemon_in() {
    need_daemons
    start_case "1 2" "$OFFLOAD=10.77.0.@ OUTRIGGER_TIMEOUT=4" "$1"
    reached ready 0 1
    signal_job daemon1 1 STOP
    touch "$LAB/ranks.go"
    reached failed "${@:2}"
    signal_job daemon1 1 CONT
    sleep 1.5
    touch "$LAB/ranks.resumed"
    finish_ranks "$1"
}

a_stopped_daemon_is_named() {
    stop_daemon_in stopped_daemon 0 1
}

a_stopped_daemon_passes_on_nothing_stale() {
    stop_daemon_in stale_input 0
}

the_last_call_outlasts_an_outage() {
    start_case "1 2" "" last_call
    reached ready 0 1
    on 2 "nft 'table inet cut { chain in { type filter hook input priority 0; policy drop; }; }'"
    touch "$LAB/ranks.go"
    reached "done" 0
    sleep 1.5
    [[ ! -e $LAB/rank1.done ]] || fail "the call crossed a cut cable"
    on 2 "nft delete table inet cut"
    finish_ranks "the last call"
}

a_rank_does_not_wait_to_close_for_one_that_is_dead() {
    start_case "1 2" "" closing
    reached ready 0 1
    kill_job rank1 2
    touch "$LAB/ranks.go"
    finish rank0 || fail "closing after a death"

    start_case "1 2" "" closing
    reached ready 0 1
    on 2 "nft 'table inet cut { chain in { type filter hook input priority 0; udp dport 4791 drop; }; }'"
    touch "$LAB/ranks.go"
    reached "done" 0
    sleep 1.5
    [[ ! -e $LAB/rank0.status ]] || fail "rank 0 did not wait for a rank that was only cut off"
    kill_job rank1 2
    finish rank0 || fail "closing during a death"
    on 2 "nft delete table inet cut"
}

a_pause_outlasts_the_connect_timeout() {
    local seconds=10
    start_case "1 1 2 2" "OUTRIGGER_CONNECT_TIMEOUT=$seconds" new_link
    reached ready 0 1 2 3
    signal_job rank2 2 STOP
    touch "$LAB/ranks.go"
    sleep $((seconds + 2))
    signal_job rank2 2 CONT
    finish_ranks "a job with a paused rank"
}

# Guest 1 has huge pages, which libibverbs cannot hide from a child in part. The kernel only claims to
# be old, unless RXE_BOOT names one that is.
a_fork_is_safe_on_an_old_kernel() {
    local old="setarch --uname-2.6" job="--memory private --iters 1 -v" guest variables program
    need_daemons
    on 1 "echo 64 >/proc/sys/vm/nr_hugepages"
    for guest in 1 2; do
        start "old$guest" "$guest" \
            "exec env $SMALL OUTRIGGER_TRANSPORT=verbs OUTRIGGER_ADDR=10.77.0.$guest $old dpu_server --port 13340"
        await -s "$LAB/old$guest.out"
    done
    for variables in "" "$OFFLOAD=10.77.0.@ XCCL_TEAM_DPU_SERVER_PORT=13340"; do
        for program in old_kernel forks; do
            start_case "1 2" "$variables $old" "$program"
            finish_ranks "$program, with '$variables'"
            ! grep NIC "$LAB"/{rank,old}?.err || fail "memory was not registered"
        done
    done
    perf "1 2" "$SMALL $variables $old" "allreduce --sizes 200K --dpu $job"
    rows '[.links[] | select(.to | startswith("DPU worker"))][0] | .work_requests <= 2 and .copied_bytes < 300'
    # Only a segment that has part of an end page is copied.
    perf "1 2" "$SMALL $old" "allreduce --sizes 2M $job"
    rows '.links[0].copied_bytes < 2 * 16384 + 1000'
    kill_job old1 1
    kill_job old2 2
    on 1 "echo 0 >/proc/sys/vm/nr_hugepages"
}

ordinary_memory_may_be_remapped_forked_and_read_only() {
    local variables
    need_daemons
    for variables in "" "$OFFLOAD=10.77.0.@"; do
        start_case "1 2" "$variables" new_pages
        finish_ranks "new pages, with '$variables'"
        ! grep NIC "$LAB"/rank?.err || fail "a buffer was copied"
    done
}

a_buffer_that_stays_pinned_is_never_handed_back() {
    local variables
    need_daemons
    for variables in "" "$OFFLOAD=10.77.0.@"; do
        start_case "1 2" "$variables LD_PRELOAD=/run/lab/bin/no-dereg.so" new_pages
        ! finish rank0 || fail "rank 0 went on"
        ! finish rank1 || fail "rank 1 went on"
        grep -q "would not let go of a call's buffer" "$LAB"/rank?.err || fail "no rank said why"
    done
}

slots_of_2_mib_are_on_huge_pages() {
    on 1 "echo 128 >/proc/sys/vm/nr_hugepages"
    perf "1 2" "OUTRIGGER_SEGMENT_SIZE=2M OUTRIGGER_LOG=debug" "allreduce --sizes 8 --iters 1"
    grep -E 'mapped a region.* len=[0-9]{8}' "$LAB/rank0.err" >"$LAB/regions" || fail "no receive buffers"
    ! grep -v "reserved huge pages" "$LAB/regions" || fail "receive buffers are on small pages"
    on 1 "echo 0 >/proc/sys/vm/nr_hugepages"
}

RXE_CASES+=(
    a_buffer_that_stays_pinned_is_never_handed_back
    slots_of_2_mib_are_on_huge_pages
    ordinary_memory_may_be_remapped_forked_and_read_only
    averages_do_not_overflow
    a_stopped_daemon_is_named
    a_stopped_daemon_passes_on_nothing_stale
    the_last_call_outlasts_an_outage
    a_rank_does_not_wait_to_close_for_one_that_is_dead
    a_pause_outlasts_the_connect_timeout
    a_fork_is_safe_on_an_old_kernel
)
