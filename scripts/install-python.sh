#!/usr/bin/env bash
# install-python.sh VENV [EXTRA]: install perdure, editable and pinned, into a virtual environment.
source "$(dirname "$0")/common.sh"
venv=$1

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    fail "perdure needs Python 3.11 or newer. Install it, or name it: make PYTHON=/path/to/python"
}

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    # Debian ships Python without the part of venv that installs pip.
    "$python" -c 'import ensurepip' 2>/dev/null ||
        apt_install "$("$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"
    "$python" -m venv "$venv"
fi
echo "Installing perdure${2:+[$2]} into $venv"
"$venv/bin/python" -m pip install -q --disable-pip-version-check -c constraints.txt -e ".${2:+[$2]}"
# pip does not compile an editable install, and where Python may not write bytecode, every process
# that a test starts would compile it anew.
"$venv/bin/python" -m compileall -q perdure streams actors supervisor tests/support
