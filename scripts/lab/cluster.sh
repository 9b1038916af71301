# shellcheck shell=bash
# What the stages that run in scripts/lab/cluster share. Source it after scripts/lib.sh.

# enter_cluster PAIRS: runs the stage again inside a cluster, in an empty directory and with the
# programs on its PATH. It returns only there.
enter_cluster() {
    if [[ -n ${CLUSTER_INSIDE:-} ]]; then
        WORK=$(mktemp -d)
        trap 'rm -rf "$WORK"' EXIT
        cd "$WORK" || exit
        return
    fi
    need_packages iproute2 jq
    need_root "making network namespaces"
    # With a test among the targets, dependencies get the unit stage's features and are not rebuilt.
    cargo build --locked --bins --test service
    as_root env PATH="$TARGET_DIR/debug:$PATH:/usr/sbin" timeout -s KILL 600 \
        scripts/lab/cluster run "$1" "scripts/stages/${0##*/}"
    exit
}

# fail REASON: ends the stage, with the end of each log.
fail() {
    tail -n 5 -- *.log >&2
    echo "failed: $*" >&2
    exit 1
}

# eventually WHAT COMMAND...
eventually() {
    local deadline=$((SECONDS + 120))
    until "${@:2}" &>/dev/null; do
        ((SECONDS < deadline)) || fail "gave up waiting until $1"
        sleep 0.2
    done
}

# daemon_says DPU FILTER: whether a jq filter holds for a daemon's status.
daemon_says() {
    cluster on "$1" outrigger dpus status localhost --json | jq -e ".dpus[0] | $2" >/dev/null
}

# counted NODE INTERFACE rx|tx
counted() {
    ip -n "$1" -json -statistics link show "$2" | jq ".[0].stats64.$3.bytes"
}

# check_counters PAIRS BYTES: after an allreduce of BYTES, each DPU has fetched it from its host and
# stored it back over the wire, and exchanged as much with other DPUs. No host has.
check_counters() {
    local pair interface way bytes
    for ((pair = 1; pair <= $1; pair++)); do
        for interface in pci uplink; do
            for way in rx tx; do
                bytes=$(counted "dpu$pair" $interface $way)
                ((bytes >= $2)) || fail "dpu$pair has only $bytes bytes of $way on $interface"
            done
        done
        bytes=$(counted "host$pair" uplink tx)
        ((bytes < $2)) || fail "host$pair itself sent $bytes bytes to the network"
    done
    echo "bytes sent: dpu2 to its host $(counted dpu2 pci tx), dpu2 to other DPUs" \
        "$(counted dpu2 uplink tx), host2 to other hosts $(counted host2 uplink tx)"
}
