# shellcheck shell=bash
# More cases for the verbs stage: `doctor --job`, and what follows from a machine's devices. Source it
# after rxe-cases.sh.

# doctor_job STATUS VARIABLES [OPTIONS]: rank 0 ends with that status, and rank 1 prints nothing.
doctor_job() {
    local status=0
    start_program "1 2" "$2" "outrigger doctor --job ${3:-}"
    finish rank0 || status=$?
    if ! finish rank1 || ((status != $1)) || [[ -s $LAB/rank1.out ]]; then
        fail "doctor --job, with '$2'"
    fi
}

# reports PATTERN: it matches within one entry of the report.
reports() {
    tr '\n' '\r' <"$LAB/rank0.out" | sed 's/\r  */ /g' | tr '\r' '\n' | grep -E "$1" >/dev/null ||
        fail "the report lacks /$1/"
}

doctor_tries_each_rail_and_daemon() {
    local rail0='rxe0:1 GID 1 \(10.77.0.1\) to rxe0:1 GID 1 \(10.77.0.2\), RoCEv2, MTU 4096'
    need_daemons
    write_port_file host-ports 61100
    doctor_job 0 "$OFFLOAD=10.77.0.@ HCCL_RDMA_QP_PORT_CONFIG_PATH=host-ports OUTRIGGER_DEVICES=rxe0,rxe1" \
        "--seconds 120"
    reports "rails .*over verbs.*$rail0; 3 lanes, source ports 61100,61101,49152, and 61102,65535,61102 back"
    reports 'rails .*over verbs.*rxe1:1 GID 1 \(10.78.0.2\), RoCEv2, MTU 1024; 1 lane, source ports any'
    reports 'host to DPU .*over verbs.*rank 1 \(guest2\) to 10.77.0.2:13337: allreduce at .* MTU'
    reports "DPU to DPU .*over verbs.*$rail0; 3 lanes, source ports 62100,62101,49152"
}

doctor_flags_a_dead_rail_and_a_slow_one() {
    local rails=OUTRIGGER_DEVICES=rxe0,rxe1
    on 2 "nft 'table inet cut { chain in {
        type filter hook input priority 0; ip saddr 10.77.0.1 udp dport 4791 drop; }; }'"
    doctor_job 1 "$rails" "--seconds 12"
    on 2 "nft delete table inet cut"
    reports '^FAIL  rails .*1 of 2 failed.*rxe0:1 GID 1 \(10.77.0.2\), RoCEv2, MTU 4096'
    reports 'rails .*1 of 2 (passed|slow).*rxe1:1'

    on 2 "tc qdisc add dev eth1 root handle 1: htb default 1 &&
        tc class add dev eth1 parent 1: classid 1:1 htb rate 500kbit"
    doctor_job 0 "$rails"
    on 2 "tc qdisc del dev eth1 root"
    reports '^warn  rails .*1 of 2 slow.* 0\.[0-9] Mbit/s back; rxe1:1'
}

# Soft-RoCE has no NUMA node, so the daemon is shown a copy of sysfs in which rxe0 has one.
memory_goes_on_the_node_of_the_nic() {
    local class=/sys/class/infiniband count
    cat >"$LAB/with-node.sh" <<END
real=\$(realpath $class/rxe0)
mount -t tmpfs tmpfs $class
mkdir -p $class/rxe0/device
ln -s \$real/ports \$real/node_* $class/rxe0/
echo 0 >$class/rxe0/device/numa_node
exec dpu_server --port 13341
END
    start daemon8 2 "exec unshare --mount sh -e with-node.sh"
    await -s "$LAB/daemon8.out"
    count="awk '/prefer:0/ { for (i = 3; i <= NF; i++) if (sub(/^N0=/, \"\", \$i)) pages += \$i }
        END { print pages + 0 }' /proc/$(<"$LAB/daemon8.pid")/numa_maps"
    (($(on 2 "$count") == 4096)) || fail "the staging memory does not prefer the NIC's node"
    start_endless_job "XCCL_TEAM_DPU_ENABLE=1 XCCL_TEAM_DPU_SERVER_HOSTNAME=10.77.0.2 XCCL_TEAM_DPU_SERVER_PORT=13341" --dpu
    (($(on 2 "$count") > 4096)) || fail "the links' buffers do not prefer the NIC's node"
    kill_job rank0 1
    fails_with rank1 'rank 0'
    fails_with rank2 'rank 0'
    kill_job daemon8 2
}

# As in a container, sysfs lists both devices and /dev has only the second.
a_device_that_cannot_be_opened_is_skipped() {
    cat >"$LAB/contained.sh" <<'END'
mkdir -p /run/devices
cp -a /dev/infiniband/uverbs1 /run/devices/
mount --bind /run/devices /dev/infiniband
exec "$@"
END
    takes_device "unshare --mount sh -e contained.sh" 1
}

# Both hosts reach their daemons by addresses that are labelled as a BlueField's management interface.
daemons_keep_off_a_management_interface() {
    local guest
    for guest in 1 2; do
        on "$guest" "ip address add 10.79.0.$guest/24 dev eth0 label oob_net0"
        start "managed$guest" "$guest" "exec env OUTRIGGER_TRANSPORT=tcp dpu_server --port 13342"
        await -s "$LAB/managed$guest.out"
    done
    doctor_job 0 "XCCL_TEAM_DPU_ENABLE=1 XCCL_TEAM_DPU_SERVER_HOSTNAME=10.79.0.\$((3 - @)) XCCL_TEAM_DPU_SERVER_PORT=13342" "--seconds 120"
    reports 'DPU to DPU .*over tcp.*; 10.7[78].0.2 to 10.7[78].0.1;'
    grep -q 'data for guest1 crosses oob_net0' "$LAB/managed2.err" || fail "no warning names the interface"
    for guest in 1 2; do
        kill_job "managed$guest" "$guest"
        on "$guest" "ip address del 10.79.0.$guest/24 dev eth0"
    done
}

RXE_CASES+=(
    daemons_keep_off_a_management_interface
    a_device_that_cannot_be_opened_is_skipped
    doctor_tries_each_rail_and_daemon
    doctor_flags_a_dead_rail_and_a_slow_one
    memory_goes_on_the_node_of_the_nic
)
