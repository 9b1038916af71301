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
