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
    as_root apt-get update -qq || cannot_run "apt-get update failed"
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
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=120 "${missing[@]}" >/dev/null ||
        cannot_run "apt-get could not install ${missing[*]}"
}
