#!/bin/sh
# Makes .venv beside this file and installs saage into it. Safe to run again.
# With arguments, then runs them in that environment: ./setup.sh pytest -q
set -eu

root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd -P)
venv=$root/.venv
stamp=$venv/installed-from
case $(uname -s) in
MINGW* | MSYS*) programs=$venv/Scripts ;;
*) programs=$venv/bin ;;
esac

die() {
    printf 'setup: %s\n' "$@" >&2
    exit 1
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' >/dev/null 2>&1
}

# An editable install holds this folder's path, so a checkout that has moved installs again.
wanted() {
    printf '%s\n' "$root"
    cat "$root/pyproject.toml"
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
    rm -f "$stamp"
    if command -v uv >/dev/null; then
        uv pip install --quiet --python "$programs/python" -e '.[dev]'
    else
        "$programs/python" -m pip --version >/dev/null 2>&1 || "$programs/python" -m ensurepip
        "$programs/python" -m pip install --quiet --disable-pip-version-check -e '.[dev]'
    fi || die "the install failed. Mend what is reported above, and run this again."
    wanted >"$stamp"
}

needs_doctor=$(($# == 0))
if [ ! -x "$programs/python" ] || [ "$(wanted)" != "$(cat "$stamp" 2>/dev/null)" ]; then
    (install) >&2 </dev/null
    needs_doctor=1
fi

export VIRTUAL_ENV="$venv" PATH="$programs:$PATH"
unset PYTHONHOME
[ "$needs_doctor" = 0 ] || saage doctor >&2 </dev/null || true
[ $# = 0 ] || exec "$@"
echo "setup: ready. To use it in this shell: . \"$programs/activate\"" >&2
