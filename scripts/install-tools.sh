#!/usr/bin/env bash
# Make sure that PATH or .tools/bin has the programs of the slow tests. No service is started.
source "$(dirname "$0")/common.sh"
mkdir -p .tools/bin
PATH=$PWD/.tools/bin:$PATH

# Installing Debian's prometheus would start a service that listens on every address. The programs
# need only the C library, so the package is unpacked instead.
unpack_prometheus() {
    local folder=.tools/prometheus package
    apt_update && mkdir -p $folder && (cd $folder && apt-get -qq download prometheus) || return
    # Debian 12 has promtool in that package, and no other.
    (cd $folder && apt-get -qq download promtool 2>/dev/null) || true
    for package in "$folder"/*.deb; do
        dpkg-deb -x "$package" $folder && rm "$package" || return
    done
    ln -sf ../prometheus/usr/bin/{prometheus,promtool} .tools/bin/
}

from_conda() { conda_create ".tools/$1" "$1" && ln -sf "../$1/bin/$1" .tools/bin/; }

missing() { fail "Could not install $1 with $2. Put it on PATH, and try again."; }

have prometheus && have promtool || unpack_prometheus || missing "Prometheus and promtool" apt
have chromium || apt_install chromium fonts-dejavu-core || missing Chromium apt
for program in docker-compose kustomize; do
    have $program || from_conda $program || missing $program "micromamba, mamba or conda"
done

# The AI SDK needs Node 22, which is newer than Debian's.
node_is_recent() { have node && have npm && [ "$(node -p 'parseInt(process.versions.node)')" -ge 22 ]; }
node_from_conda() { conda_create .tools/nodejs nodejs=24 && ln -sf ../nodejs/bin/{node,npm} .tools/bin/; }
node_is_recent || node_from_conda || missing "Node.js 22 or newer" "micromamba, mamba or conda"
hash -r

packages="ai@7.1.21 openapi-fetch@0.17.0 openapi-typescript@7.13.0 typescript@5.9.3 zod@4.6.7"
if [ "$(cat .tools/node/installed 2>/dev/null)" != "$packages" ]; then
    echo "Installing $packages with npm"
    mkdir -p .tools/node
    (cd .tools/node && npm install --prefix . --silent --save-exact --no-package-lock \
        --ignore-scripts --no-audit --no-fund $packages) || fail "Could not install $packages with npm."
    echo "$packages" >.tools/node/installed
fi
