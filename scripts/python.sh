# shellcheck shell=bash
# What the scripts that run Python share. Source it after scripts/lib.sh.

LINTERS=$CACHE/python-linters/bin
PYTORCH_VERSION=${PYTORCH_VERSION:-2.14}

# Installs ruff and mypy in $LINTERS.
need_linters() {
    [[ -x $LINTERS/mypy && -x $LINTERS/ruff ]] && return
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    python3 -m venv "${LINTERS%/bin}"
    "$LINTERS/pip" install --quiet --no-compile ruff==0.17.8 mypy==2.5.0 ||
        cannot_run "pip could not install ruff and mypy"
}

# Sets $PYTHON to an interpreter with conda-forge's CPU build of PyTorch. PyPI's brings CUDA along.
need_pytorch() {
    local prefix=$CACHE/pytorch-$PYTORCH_VERSION
    if [[ ! -e $prefix/.installed ]]; then
        have micromamba || cannot_run "installing PyTorch needs micromamba"
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge \
            "pytorch-cpu=$PYTORCH_VERSION" numpy pip pytest >&2 ||
            cannot_run "micromamba could not install PyTorch $PYTORCH_VERSION"
        touch "$prefix/.installed"
    fi
    export PYTHON=$prefix/bin/python OMP_NUM_THREADS=1
}

# Sets $TRAINERS to an interpreter that also has Lightning, Hugging Face's libraries, torchft and what
# PyTorch's own tests need.
need_trainers() {
    local prefix=$CACHE/trainers-$PYTORCH_VERSION
    local packages=(lightning==2.6.6 accelerate==1.16.0 transformers==5.27.1 torchft==0.2.0
        expecttest==0.3.0)
    # torchft imports a name that the latest OpenTelemetry lacks.
    packages+=(opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1)
    TRAINERS=$prefix/bin/python
    [[ -e $prefix/.installed && $(<"$prefix/.installed") == "${packages[*]}" ]] && return
    "$PYTHON" -m venv --clear --system-site-packages --without-pip "$prefix"
    "$TRAINERS" -m pip install --quiet --no-compile "${packages[@]}" ||
        cannot_run "pip could not install ${packages[*]}"
    echo "${packages[*]}" >"$prefix/.installed"
}

# Builds $outrigger and the package, which it lays out in $work as maturin would.
# scripts/check-python-install tests maturin's own.
# shellcheck disable=SC2034
need_backend() {
    need_packages g++ iproute2
    need_pytorch
    # With a test among the targets, dependencies get the unit stage's features and are not rebuilt.
    cargo build --locked --quiet --bins --test service
    PYO3_NO_PYTHON=1 cargo build --locked --quiet -p outrigger-python
    outrigger=$TARGET_DIR/debug/outrigger PATH=$TARGET_DIR/debug:$PATH

    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cp -rL bindings/python/python/outrigger "$work"
    cp "$TARGET_DIR/debug/liboutrigger_python.so" "$work/outrigger/_native.abi3.so"
    export PYTHONPATH=$work OUTRIGGER_ADDR=127.0.0.1
    CXXFLAGS="-Wall -Wextra -Werror" "$PYTHON" -c "import outrigger.torch"

    pytest=(-m pytest -p no:cacheprovider --quiet --color=no --tb=short -rs)
    in_job=("${pytest[@]}" --exitfirst bindings/python/tests/in_job)
}

# run_tests NAME COMMAND...: shows the ranks' output only if one fails, and otherwise what could not run.
run_tests() {
    timeout 600 "${@:2}" </dev/null &>"$work/log" || { cat "$work/log"; exit 1; }
    grep ^SKIPPED "$work/log" | sort -u || true
    echo "$1: $(grep -Eo '[0-9]+ passed.*' "$work/log" | tail -n 1)"
}
