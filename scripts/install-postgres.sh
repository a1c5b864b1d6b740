#!/usr/bin/env bash
# Make sure that PATH or .tools/bin has postgres. No service is started.
source "$(dirname "$0")/common.sh"
PATH=$PWD/.tools/bin:$PATH

link() { [ -x "$1" ] && mkdir -p .tools/bin && ln -sf "$1" .tools/bin/postgres; }

# Debian keeps each version's programs off PATH.
from_system() { link "$(printf '%s\n' /usr/lib/postgresql/*/bin/postgres | sort -V | tail -1)"; }
from_conda() { conda_create .tools/postgres postgresql && link "$PWD/.tools/postgres/bin/postgres"; }

# Debian's package starts a server unless it is told to make no cluster.
from_apt() {
    apt_install postgresql-common &&
        pg_conftool /etc/postgresql-common/createcluster.conf set create_main_cluster false &&
        apt_install postgresql && from_system
}

have postgres && exit
# Root's tests run the server as nobody, who may have no way into .tools/, so root prefers apt.
if [ "$(id -u)" = 0 ]; then sources="system apt conda"; else sources="system conda"; fi
for source in $sources; do
    "from_$source" && exit
done
fail "Could not install PostgreSQL. Put postgres on PATH, or install micromamba, and try again."
