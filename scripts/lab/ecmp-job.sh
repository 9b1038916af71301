# shellcheck shell=bash
# Two-rank jobs on the ECMP fabric, for scripts that have sourced scripts/lib.sh.

ECMP=$ROOT/scripts/lab/ecmp
declare -A ADDRESS=([a4]=10.77.1.2 [b4]=10.77.2.2 [a6]=fd77:1::2 [b6]=fd77:2::2)

# enter_fabric PROGRAMS SCRIPT: runs SCRIPT as root beside a new fabric, and exits with its status.
# There $PROGRAMS is the directory of the built programs, and $WORK is scratch space.
enter_fabric() {
    need_root "making network namespaces"
    local scratch status=0
    scratch=$(mktemp -d)
    as_root env PROGRAMS="$1" WORK="$scratch" ECMP_SEED="${ECMP_SEED:-1}" "$ECMP" run "${@:2}" || status=$?
    as_root rm -rf "$scratch"
    exit "$status"
}

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# port_file NAME PORTS_OF_A PORTS_OF_B: writes a port file for both families, and prints its path.
port_file() {
    local family
    mkdir -p "$WORK/$1"
    for family in 4 6; do
        echo "${ADDRESS[a$family]},${ADDRESS[b$family]}=$2"
        echo "${ADDRESS[b$family]},${ADDRESS[a$family]}=$3"
    done >"$WORK/$1/MultiQpSrcPort.cfg"
    echo "$WORK/$1"
}

# on_host HOST PORT_FILE [NAME=VALUE...] COMMAND...: replaces the shell, so start it with `&`.
# No setting of this machine's or the caller's reaches COMMAND.
on_host() {
    exec ip netns exec "$1" timeout 200 env -i OUTRIGGER_ETC="$WORK/etc" \
        HCCL_RDMA_QP_PORT_CONFIG_PATH="$2" "${@:3}"
}

# allreduce FAMILY PORT_FILE PERF_ARGUMENT...: runs a rank on each host, which fails on a wrong
# result. Rank 0's rows go to $WORK/rows, and what both log to $WORK/log.
allreduce() {
    local family=$1 hosts=(a b) rank ranks=() failed=
    : >"$WORK/rows"
    : >"$WORK/log"
    for rank in 0 1; do
        on_host "${hosts[rank]}" "$2" RANK="$rank" WORLD_SIZE=2 \
            MASTER_ADDR="${ADDRESS[a$family]}" MASTER_PORT=29500 \
            XCCL_TEAM_DPU_SERVER_HOSTNAME="${ADDRESS[${hosts[rank]}$family]}" \
            "$PROGRAMS/outrigger" perf allreduce --transport tcp --json "${@:3}" \
            >>"$WORK/rows" 2>>"$WORK/log" &
        ranks+=($!)
    done
    for rank in "${ranks[@]}"; do wait "$rank" || failed=yes; done
    [[ -z $failed ]] || fail "allreduce ${*:3}: $(<"$WORK/log")"
}

# column NAME: that field of each row of the last job.
column() {
    sed -n "s/.*\"$1\":\([^,}]*\).*/\1/p" "$WORK/rows"
}
