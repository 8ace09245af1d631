#!/bin/sh
# Makes .venv beside this file and installs saage into it. Safe to run again.
#   ./setup.sh saage ...   installs what users need, then runs saage
#   ./setup.sh pytest -q   installs everything, then runs that or any other command
#   ./setup.sh             installs everything
set -eu

root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd -P)
venv=$root/.venv
case $(uname -s) in
MINGW* | MSYS*) programs=$venv/Scripts ;;
*) programs=$venv/bin ;;
esac
case ${1:-} in
saage) extras=server,mcp stamp=light-install-from ;;
*) extras=dev stamp=installed-from ;;
esac

die() {
    printf 'setup: %s\n' "$@" >&2
    exit 1
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' >/dev/null 2>&1
}

# An editable install records this folder's path, so a checkout that has moved installs again.
wanted() {
    printf '%s\n' "$root"
    cat "$root/pyproject.toml"
}

is_current() {
    [ -x "$programs/python" ] && [ "$(wanted)" = "$(cat "$venv/$1" 2>/dev/null)" ]
}

make_venv() {
    if command -v uv >/dev/null; then
        uv venv --quiet --no-project --python '>=3.10' "$venv" ||
            die "uv could not make $venv. saage needs Python 3.10 or later."
        return
    fi
    for python in python3 python python3.14 python3.13 python3.12 python3.11 python3.10 ''; do
        ! is_recent "$python" || break
    done
    [ -n "$python" ] ||
        die "saage needs Python 3.10 or later; found $(python3 --version 2>/dev/null || echo none)." \
            "Install a newer Python, or uv, and run this again."
    "$python" -c 'import ensurepip, venv' 2>/dev/null ||
        die "$python has no venv module, or no ensurepip." \
            "Install it (on Debian and Ubuntu: apt install python3-venv), or uv, and run this again."
    "$python" -m venv "$venv" || die "$python could not make $venv."
}

install() {
    cd "$root"
    [ -e "$venv" ] || make_venv
    is_recent "$programs/python" ||
        die "$venv has no working Python 3.10 or later. Remove that folder, and run this again."
    echo "setup: installing saage into $venv"
    for each in installed-from light-install-from; do
        is_current "$each" || rm -f "$venv/$each"
    done
    set -- -e ".[$extras]" pytest # the demo flow runs pytest
    if command -v uv >/dev/null; then
        uv pip install --quiet --python "$programs/python" pip "$@" # so that you can add extras
    else
        "$programs/python" -m pip --version >/dev/null 2>&1 || "$programs/python" -m ensurepip
        "$programs/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
    fi || die "the install failed. Fix the error above, and run this again."
    # Python compiles a module on first use. That is too late for tests, which have time limits,
    # and with this variable set it would do so on every use.
    if [ "$extras" = dev ] || [ -n "${PYTHONDONTWRITEBYTECODE:-}" ]; then
        "$programs/python" -W ignore -m compileall -qq -j 0 -x 'site-packages.*[^a-z]tests[^a-z]' "$venv"/[Ll]ib || true
    fi
    wanted >"$venv/$stamp"
}

needs_doctor=$(($# == 0))
if ! is_current installed-from && ! is_current "$stamp"; then
    (install) >&2 </dev/null
    needs_doctor=1
fi

export VIRTUAL_ENV="$venv" PATH="$programs:$PATH"
unset PYTHONHOME
[ "$needs_doctor" = 0 ] || saage doctor >&2 </dev/null || true
[ $# = 0 ] || exec "$@"
echo "setup: ready. To use it in this shell: . \"$programs/activate\"" >&2
