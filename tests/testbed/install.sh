#!/usr/bin/env bash
# Installs the real parts that some tests need, outside the checkout:
#   install.sh minio   an S3 server that checks signatures and policies (needs micromamba)
#   install.sh vllm    the official vLLM, in an environment of its own (9 GB)
#   install.sh cluster Kubernetes and an image builder (needs root, Debian and micromamba)
set -euo pipefail

TESTBED=${HEADRACE_TESTBED:-$HOME/.cache/headrace-testbed}
VLLM_VERSION=0.33.0  # vllm_worker.py uses its internals
PYTHON=$(cd "$(dirname "$0")/../.." && pwd)/.venv/bin/python

conda() { # FOLDER PACKAGE...
  command -v micromamba >/dev/null || { echo "install micromamba first" >&2; exit 1; }
  rm -rf "${TESTBED:?}/$1"
  micromamba create --quiet --yes --prefix "$TESTBED/$1" --channel conda-forge "${@:2}"
}

install_minio() {
  [ -x "$TESTBED/minio/bin/minio" ] || conda minio minio-server
}

install_vllm() {
  local env=$TESTBED/vllm
  [ -e "$env/installed-$VLLM_VERSION" ] && return
  [ -x "$PYTHON" ] || { echo "run 'make lint' first, which makes .venv" >&2; exit 1; }
  "$PYTHON" -m venv "$env"
  "$env/bin/python" -m pip install --quiet uv
  # Compiled bytecode halves vLLM's start.
  "$env/bin/uv" pip install --quiet --compile-bytecode --python "$env/bin/python" "vllm==$VLLM_VERSION"
  touch "$env/installed-$VLLM_VERSION"
}

install_cluster() {
  [ -x "$TESTBED/kubernetes/bin/coredns" ] ||
    conda kubernetes kubernetes-{server,node,client}=1.34 etcd coredns
  local packages=(containerd runc containernetworking-plugins iptables iproute2 catatonit buildah
    mmdebstrap openssl curl procps)
  for package in "${packages[@]}"; do
    # Docker's own containerd.io package provides the first two.
    command -v "$package" >/dev/null || dpkg -s "$package" >/dev/null 2>&1 || missing+=("$package")
  done
  if [ -n "${missing:-}" ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
  fi
}

[ $# -gt 0 ] || { echo "usage: install.sh PART..." >&2; exit 2; }
mkdir -p "$TESTBED"
for part in "$@"; do "install_$part"; done
