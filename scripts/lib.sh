# shellcheck shell=bash
# What scripts/test and its stages share. Sourcing it turns on strict mode and enters the
# repository's root.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$ROOT"

# Downloaded tools. They outlive `cargo clean`, and checkouts share them.
export CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/outrigger
export TARGET_DIR=${CARGO_TARGET_DIR:-$ROOT/target}

# The exit status of a stage that lacks something. It never counts as a pass.
CANNOT_RUN=77

# cannot_run REASON: ends the stage.
cannot_run() {
    echo "cannot run: $*" >&2
    exit "$CANNOT_RUN"
}

# have COMMAND
have() {
    command -v "$1" >/dev/null
}

# Ends the stage unless as_root will work. sudo may ask for a password only on a terminal.
need_root() {
    ((EUID == 0)) && return
    have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; } && return
    cannot_run "${1:-this stage} needs root or sudo"
}

# as_root COMMAND [ARG...]
as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Refreshes apt's lists, once in a run of scripts/test.
update_package_lists() {
    local stamp=${TEST_RUN_DIR:+$TEST_RUN_DIR/package-lists-updated}
    [[ -e $stamp ]] && return
    as_root flock /run/outrigger-apt.lock apt-get update -qq || cannot_run "apt-get update failed"
    [[ -z $stamp ]] || touch "$stamp"
}

# need_packages PACKAGE...: installs those of the Debian packages that are missing.
need_packages() {
    have apt-get || cannot_run "there is no apt-get to install $*"
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    need_root "installing ${missing[*]}"
    echo "installing ${missing[*]}" >&2
    update_package_lists
    as_root flock /run/outrigger-apt.lock env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq \
        --no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}" >/dev/null ||
        cannot_run "apt-get could not install ${missing[*]}"
}

# The oldest Rust that the workspace supports.
minimum_rust() {
    sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml
}

# use_target_subdirectory NAME: keeps a build from overwriting the usual one, or waiting for its lock.
use_target_subdirectory() {
    [[ $TARGET_DIR == */"$1" ]] || TARGET_DIR+=/$1
    export CARGO_TARGET_DIR=$TARGET_DIR
}

# Puts conda-forge's build of the minimum Rust first on the PATH, for when rustup cannot help.
# use_conda_rust [PACKAGE...]
use_conda_rust() {
    have micromamba || cannot_run "rustup cannot add what this stage needs, and micromamba is missing"
    local version prefix package missing=()
    version=$(minimum_rust)
    prefix=$CACHE/rust-$version
    for package in rust "$@"; do
        compgen -G "$prefix/conda-meta/$package-$version*" >/dev/null || missing+=("$package=$version")
    done
    if ((${#missing[@]})); then
        local verb=create
        [[ -d $prefix/conda-meta ]] && verb=install
        micromamba "$verb" -q -y -p "$prefix" --override-channels -c conda-forge "${missing[@]}" >&2 ||
            cannot_run "micromamba could not install ${missing[*]}"
    fi
    export PATH=$prefix/bin:$PATH
    use_target_subdirectory "conda-rust-$version"
}

# Makes `cargo` the minimum Rust.
use_minimum_rust() {
    local version
    version=$(minimum_rust)
    if rustup run "$version" rustc -V &>/dev/null ||
        rustup toolchain install "$version" --profile minimal --no-self-update &>/dev/null; then
        export RUSTUP_TOOLCHAIN=$version
        use_target_subdirectory "rust-$version"
    else
        use_conda_rust
    fi
}

# need_rust_target TARGET: makes `cargo --target TARGET` work. It changes $TARGET_DIR.
need_rust_target() {
    [[ $TARGET_DIR == */cross/conda-* ]] || use_target_subdirectory cross
    [[ -d $(rustc --print target-libdir --target "$1") ]] && return
    rustup target add "$1" &>/dev/null && return
    if [[ $1 == *-none ]]; then
        # conda-forge has no library for bare metal, so cargo builds it from source.
        use_conda_rust rust-src
        export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=core,alloc
    else
        use_conda_rust "rust-std-$1"
    fi
}

# Makes `cargo --target aarch64-unknown-linux-gnu` link, and run programs on an emulated Armv8.0.
need_aarch64_linux() {
    need_rust_target aarch64-unknown-linux-gnu
    need_packages qemu-user
    local runner="qemu-aarch64 -cpu cortex-a72"
    if [[ $(uname -m) != aarch64 ]]; then
        need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
        export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
        runner+=" -L /usr/aarch64-linux-gnu"
    fi
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$runner
}
