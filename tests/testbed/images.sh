#!/usr/bin/env bash
# images.sh DIR TARGET...   builds targets of the real Dockerfile into DIR/TARGET.tar
#
# With LAYERS_ONLY=1 it writes no archive, and only fills the cache of layers.
# No registry is needed: the base image is made from Debian's packages. In the place of vLLM's
# image stands that base with a `vllm` command, which runs the package from a volume at /vllm.
set -euo pipefail

PROJECT=$(cd "$(dirname "$0")/../.." && pwd)
STORE=${HEADRACE_TESTBED:-$HOME/.cache/headrace-testbed}/images
OUT=$1
shift

build() { buildah --root "$STORE/root" --runroot "$STORE/run" "$@"; }
has_image() { build inspect --type image "$1" >/dev/null 2>&1; }

make_bases() {
  local root=$OUT/root container folder
  for folder in bin sbin lib lib64; do
    mkdir -p "$root/usr/$folder"
    ln -s "usr/$folder" "$root/$folder"
  done
  mmdebstrap --quiet --variant=extract --skip=check/empty \
    --include=python3,python3-pip,python3-venv,dash,coreutils,base-files,libc-bin,libstdc++6 \
    "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$root" </dev/null
  mkdir -p "$root/usr/local/bin" "$root/etc/ssl/certs"
  echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
  echo 'root:x:0:' >"$root/etc/group"
  container=$(build from scratch)
  build add --quiet "$container" "$root" /
  build config --env PATH=/usr/local/bin:/usr/bin "$container"
  build commit --quiet "$container" localhost/python-base:1
  printf '#!/bin/sh\nPYTHONPATH=/vllm/packages:/vllm/worker exec python3 -m vllm.entrypoints.cli.main "$@"\n' >"$OUT/vllm"
  build add --quiet --chmod 755 "$container" "$OUT/vllm" /usr/local/bin/vllm
  build commit --quiet --rm "$container" localhost/vllm-base:1
  rm -rf "$root" "$OUT/vllm"
}

mkdir -p "$STORE" "$OUT/cni"
# Test workers share the store. One builds, and the others then find its layers.
exec 9>"$STORE/lock"
flock --timeout 1500 9 || { echo "images.sh: another build still holds $STORE/lock" >&2; exit 1; }
has_image localhost/vllm-base:1 || make_bases

# pip in the build gets this machine's certificates and local wheels.
mounts=(--volume "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}:/etc/ssl/certs/ca-certificates.crt:ro")
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\nquiet = 1\n' >"$OUT/pip.conf"
if [ -d "${PIP_FIND_LINKS:-}" ]; then
  echo 'find-links = /wheels' >>"$OUT/pip.conf"
  mounts+=(--volume "$PIP_FIND_LINKS:/wheels:ro")
fi
cp "$OUT/pip.conf" "$STORE/pip.conf"  # a fixed path, or every layer's cache would miss
mounts+=(--volume "$STORE/pip.conf:/etc/pip.conf:ro")

for target in "$@"; do
  name=localhost/headrace-$target:test
  [ "$target" != slim ] || name=localhost/headrace:test
  build bud --layers --pull-never --isolation chroot --network host --cni-config-dir "$OUT/cni" \
    "${mounts[@]}" --build-arg BASE_IMAGE=localhost/python-base:1 \
    --build-arg VLLM_IMAGE=localhost/vllm-base:1 --target "$target" --tag "$name" "$PROJECT"
  [ -z "${LAYERS_ONLY:-}" ] || continue
  rm -f "$OUT/$target.tar"
  build push --quiet "$name" "docker-archive:$OUT/$target.tar:$name"
done
