#!/usr/bin/env bash
# Installs the benchmark's peers, each into an environment of its own outside the checkout:
#   install.sh s5cmd           (needs micromamba)
#   install.sh kserve-storage
#   install.sh vllm-router
#   install.sh nginx           (needs Debian; the package is unpacked, so no service starts)
#   install.sh transformers    `transformers serve`, on the versions that Headrace is locked to
set -euo pipefail

TESTBED=${HEADRACE_TESTBED:-$HOME/.cache/headrace-testbed}
PROJECT=$(cd "$(dirname "$0")/../.." && pwd)

from_conda() { # PART PACKAGE...
  command -v micromamba >/dev/null || { echo "install micromamba first" >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$TESTBED/$1" --channel conda-forge "${@:2}"
}

from_pypi() { # PART REQUIREMENT...
  "${PYTHON:-python3}" -m venv "$TESTBED/$1"
  "$TESTBED/$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

locked() { grep "^$1==" "$PROJECT/requirements.lock"; }

install_s5cmd() { from_conda s5cmd s5cmd; }

install_kserve-storage() { from_pypi kserve-storage kserve-storage; }

install_vllm-router() { from_pypi vllm-router vllm-router; }

install_nginx() (
  mkdir "$TESTBED/nginx" && cd "$TESTBED/nginx"
  apt-get download -qq nginx
  dpkg --extract nginx_*.deb .
  ln -s usr/sbin bin
)

install_transformers() {
  from_pypi transformers "$(locked torch)" "$(locked transformers)" 'transformers[serving]' requests
}

[ $# -gt 0 ] || { echo "usage: install.sh PART..." >&2; exit 2; }
mkdir -p "$TESTBED"
for part in "$@"; do
  declare -F "install_$part" >/dev/null || { echo "there is no part $part" >&2; exit 2; }
  rm -rf "${TESTBED:?}/$part"
  "install_$part"
done
