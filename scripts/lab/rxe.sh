# shellcheck shell=bash
# Two hosts with real RDMA verbs, on a machine that has none. Source it after lib.sh.
#
# Guests 1 and 2 are emulated machines that run Debian's kernel with Soft-RoCE. They see this
# machine's files read-only, and $LAB as their working directory, with $LAB/bin on the PATH.
# Guest N has rxe0 (10.77.0.N, fd77::N) and rxe1 (10.78.0.N, fd78::N). Their cables are Unix sockets,
# so no packet leaves the pair. $LAB/wire.pcap holds the start of every packet between the rxe0s.
#
#   boot_guests
#   start JOB GUEST COMMAND     runs a shell command; its output goes to $LAB/JOB.out and JOB.err
#   finish JOB                  waits for it and returns its status
#   on GUEST COMMAND            does both, and prints the output
#   kill_job JOB GUEST          kills a job whose command begins with `exec`

# Nothing lists crc32 as a dependency: rxe asks for it at run time.
RXE_MODULES=(virtio_pci virtio_net 9pnet_virtio 9p crc32_generic rdma_rxe nf_tables nft_quota
    sch_htb cls_u32)
# The kernel, as `vmlinuz` and `modules/*`. Set this to try another than Debian's usual one.
RXE_BOOT=${RXE_BOOT:-$CACHE/rxe-boot-$(cksum <<<"${RXE_MODULES[*]}" | cut -d ' ' -f 1)}
RXE_JOB_SECONDS=${RXE_JOB_SECONDS:-300}
RXE_LIFE_SECONDS=${RXE_LIFE_SECONDS:-1800}
# With the same addresses at each start, QEMU translates a program once and not at every run. The
# guests' old CPU has no AVX or five-level paging either, which are slow to emulate.
RXE_QUICK="norandmaps init_on_alloc=0"
rxe_guests=()

# Unpacks Debian's kernel, without installing it, and keeps the modules that the guests load.
fetch_kernel() (
    local package version module count=10
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
    [[ $package ]] || cannot_run "the guests need Debian's linux-image-amd64 package"
    version=${package#linux-image-}
    rm -rf "$RXE_BOOT"
    mkdir -p "$RXE_BOOT/modules"
    cd "$RXE_BOOT" || exit
    apt-get download -qq -o APT::Sandbox::User=root "$package"
    dpkg-deb --extract ./*.deb unpacked
    [[ -e unpacked/lib ]] || ln -s usr/lib unpacked/lib
    depmod --basedir unpacked "$version"
    while read -r module; do
        cp "$module" "modules/$((count++))-${module##*/}"
    done < <(modprobe --dirname unpacked --set-version "$version" --show-depends --all \
        "${RXE_MODULES[@]}" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    mv "unpacked/boot/vmlinuz-$version" vmlinuz
    rm -rf unpacked ./*.deb
)

pack_initrd() (
    mkdir -p "$LAB"/initrd/{bin,root}
    cd "$LAB/initrd" || exit
    cp -r "$RXE_BOOT/modules" .
    cp "$(command -v busybox)" bin/
    cp "$ROOT/scripts/lab/rxe-init" init
    find . | cpio --quiet --create --format=newc >../initrd.cpio
)

# Waits until `test` accepts the arguments.
await() {
    local deadline=$((SECONDS + RXE_JOB_SECONDS))
    until test "$@"; do
        if ((SECONDS > deadline)) || ! kill -0 "${rxe_guests[-1]}" || ! kill -0 "${rxe_guests[0]}"; then
            echo "gave up waiting for ${*: -1}" >&2
            tail -n 20 "$LAB"/guest?.console >&2
            return 124
        fi
        sleep 0.1
    done
}

launch_guest() {
    local guest=$1 listens=$2 nic cables=()
    shift 2
    for nic in 0 1; do
        cables+=(-netdev "stream,id=cable$nic,server=$listens,addr.type=unix,addr.path=$LAB/cable$nic")
        cables+=(-device "virtio-net-pci,netdev=cable$nic,romfile=,mac=52:54:00:77:0$nic:0$guest")
    done
    mkfifo "$LAB/guest$guest".{in,out}
    # On a busy machine the kernel's check of the timer sees no ticks, and panics.
    timeout "$RXE_LIFE_SECONDS" qemu-system-x86_64 -accel tcg -cpu Nehalem -m 2G \
        -nodefaults -display none -no-reboot \
        -serial "file:$LAB/guest$guest.console" -serial "pipe:$LAB/guest$guest" \
        -kernel "$RXE_BOOT/vmlinuz" -initrd "$LAB/initrd.cpio" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check $RXE_QUICK guest=$guest" \
        -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=$LAB,mount_tag=lab,security_model=none" \
        "${cables[@]}" "$@" </dev/null &
    rxe_guests+=($!)
}

stop_guests() {
    kill "${rxe_guests[@]}" 2>/dev/null || true
    wait "${rxe_guests[@]}" || true
    rm -rf "$LAB"
}

# Starts both guests. They stop when the script ends.
boot_guests() {
    [[ $(uname -m) == x86_64 ]] || cannot_run "the guests run this machine's programs as x86-64"
    need_packages qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers
    if [[ ! -f $RXE_BOOT/vmlinuz ]]; then
        need_root "refreshing the package lists"
        update_package_lists
        PATH=$PATH:/usr/sbin:/sbin fetch_kernel
    fi
    LAB=$(mktemp -d)
    trap stop_guests EXIT
    mkdir "$LAB/bin"
    cp "$ROOT/scripts/lab/rxe-guest" "$LAB/"
    pack_initrd
    launch_guest 1 on -object "filter-dump,id=tap,netdev=cable0,maxlen=96,file=$LAB/wire.pcap"
    await -S "$LAB/cable1"
    launch_guest 2 off
    await -e "$LAB/guest1.up"
    await -e "$LAB/guest2.up"
}

start() {
    local job=$1 guest=$2
    rm -f "$LAB/$job".{pid,out,err,status}
    printf 'echo $$ >%s.pid\n%s\n' "$job" "$3" >"$LAB/$job.sh"
    # Opened for reading too, so that a guest that has died cannot block this.
    echo "$job" 1<>"$LAB/guest$guest.in"
}

finish() {
    await -s "$LAB/$1.status" || return
    return "$(<"$LAB/$1.status")"
}

on() {
    local status=0
    start command "$1" "$2"
    finish command || status=$?
    cat "$LAB/command.out"
    cat "$LAB/command.err" >&2
    return "$status"
}

kill_job() {
    on "$2" "kill -KILL $(<"$LAB/$1.pid")"
    # A status that came late would be taken for that of the next job with this name.
    await -s "$LAB/$1.status"
}

# Adds the C programs to $LAB/bin. The C library must be installed in $LAB/c.
build_c_programs() {
    local flags=(-std=c11 -O1 "-I$LAB/c/include") libraries=("$LAB/c/lib/liboutrigger.a" -lpthread -ldl -lm)
    cc "${flags[@]}" -s bindings/c/tests/*.c "${libraries[@]}" -o "$LAB/bin/c-tests"
    cc "${flags[@]}" -s scripts/lab/rxe-communicators.c "${libraries[@]}" -o "$LAB/bin/communicators"
    cc "${flags[@]}" -s scripts/lab/rxe-defaults.c "${libraries[@]}" -o "$LAB/bin/defaults"
    cc -shared -fPIC scripts/lab/rxe-no-srq.c -o "$LAB/bin/no-srq.so"
    # Preloaded, this makes every deregistration fail.
    cc -shared -fPIC -include errno.h -x c - -o "$LAB/bin/no-dereg.so" \
        <<<'int ibv_cmd_dereg_mr(void) { return EBUSY; }'
}

# Adds the debug builds of the command and the daemon to $LAB/bin, and moves that into the guests'
# memory, from where programs start much sooner.
install_programs() {
    local guest program
    for program in outrigger dpu_server; do
        strip --strip-debug -o "$LAB/bin/$program" "$TARGET_DIR/debug/$program"
    done
    for guest in 1 2; do
        start "cache$guest" "$guest" "cp -r bin /run/bin && mount --bind /run/bin bin"
    done
    finish cache1
    finish cache2
}
