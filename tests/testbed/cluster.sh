#!/usr/bin/env bash
# Runs a real one-node Kubernetes cluster, isolated in its own net/mount/pid/uts/ipc/cgroup namespaces.
#
#   cluster.sh up   DIR            start it (DIR must not exist); returns once pods can be created
#   cluster.sh load DIR IMAGE.tar  import an OCI or docker archive; name images localhost/NAME:TAG
#   cluster.sh exec DIR CMD...     run CMD on the cluster's network, with KUBECONFIG and cluster DNS
#   cluster.sh ctr  DIR ARG...     run containerd's client
#   cluster.sh bounce DIR          kill the API server, and start it again after 12 s
#   cluster.sh down DIR            stop everything and remove DIR (safe to repeat)
#
# Needs root, cgroup v1 and the programs in NEEDED on PATH; `install.sh cluster` brings them.
# The node has eight pretend GPUs and no route out. It enforces no NetworkPolicy.
# The only absolute paths below are kernel interfaces and the system directories that the
# daemons insist on, which are covered up inside the private mount namespace.
set -euo pipefail

NEEDED="etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl
        coredns containerd ctr runc iptables catatonit openssl ip unshare nsenter findmnt pgrep curl"
NODE=node1 NODE_IP=10.244.0.1 POD_NET=10.244.0.0/24 SVC_NET=10.96.0.0/24 API_SVC_IP=10.96.0.1
PAUSE=localhost/pause:1
CRI=/run/containerd/containerd.sock

die() { echo "cluster.sh: $*" >&2; exit 1; }
k() { kubectl --kubeconfig "$DIR/admin.conf" --cache-dir "$DIR/kubectl-cache" "$@"; }
api() {
  curl -fsS --noproxy '*' -m 5 --cacert "$DIR/pki/ca.crt" --cert "$DIR/pki/admin.crt" \
    --key "$DIR/pki/admin.key" "https://127.0.0.1:6443$1"
}
await() { # WHAT CMD...
  local what=$1 deadline=$((SECONDS + 90)); shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what"
    sleep 0.2
  done
  echo "${SECONDS}s $what"
}
started_at() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
init_pid() { # the cluster's PID 1 as the host numbers it; fails if it is gone or the id was reused
  local pid born
  [ -f "$DIR/pid" ] && read -r pid born <"$DIR/pid" && [ "$(started_at "$pid")" = "$born" ] && echo "$pid"
}

# ---------------------------------------------------------------- files

make_ca() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj "/CN=$1" \
    -addext keyUsage=critical,keyCertSign -keyout "pki/$1.key" -out "pki/$1.crt" 2>/dev/null
}
make_cert() { # NAME CA SUBJECT [SANS]
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj "$3" \
    -CA "pki/$2.crt" -CAkey "pki/$2.key" -addext basicConstraints=critical,CA:FALSE \
    -addext extendedKeyUsage=serverAuth,clientAuth ${4:+-addext "subjectAltName=$4"} \
    -keyout "pki/$1.key" -out "pki/$1.crt" 2>/dev/null
}
make_user() { # NAME SUBJECT [SANS]
  make_cert "$1" ca "$2" "${3:-}"
  cat >"$1.conf" <<E
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: $1}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$DIR/pki/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$DIR/pki/$1.crt", client-key: "$DIR/pki/$1.key"}}]
E
}
make_pause_image() { # Debian's catatonit is static, and -P makes it a pause process
  mkdir pause
  cp -L "$(command -v catatonit)" pause/pause
  tar -C pause -cf pause/layer.tar pause
  printf '{"os":"linux","architecture":"%s","config":{"Entrypoint":["/pause","-P"]},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$(sha256sum pause/layer.tar | cut -d' ' -f1)" >pause/config.json
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$PAUSE" >pause/manifest.json
  tar -C pause -cf pause.tar manifest.json config.json layer.tar
}
write_files() {
  mkdir pki log cni var-lib var-log
  make_ca ca
  make_ca front-ca
  make_cert front front-ca /CN=front-proxy
  make_cert apiserver ca /CN=apiserver \
    "IP:127.0.0.1,IP:$NODE_IP,IP:$API_SVC_IP,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  openssl ecparam -genkey -name prime256v1 -noout -out pki/sa.key
  make_user admin /O=system:masters/CN=admin
  make_user controllers /CN=system:kube-controller-manager
  make_user scheduler /CN=system:kube-scheduler
  make_user proxy /CN=system:kube-proxy
  make_user kubelet "/O=system:nodes/CN=system:node:$NODE" "IP:$NODE_IP"
  make_pause_image

  printf 'nameserver %s\nsearch svc.cluster.local cluster.local\noptions ndots:5\n' "$NODE_IP" >resolv.conf
  cat >Corefile <<E
.:53 {
  bind $NODE_IP
  errors
  kubernetes cluster.local {
    kubeconfig $DIR/admin.conf test
  }
}
E
  cat >cni/10-pods.conflist <<E
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "$POD_NET", "gateway": "$NODE_IP"}]]}}]}
E
  cat >containerd.toml <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE"
  restrict_oom_score_adj = true  # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$CNI_PATH"
  conf_dir = "$DIR/cni"
E
  cat >kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$CRI
authentication: {x509: {clientCAFile: "$DIR/pki/ca.crt"}}
tlsCertFile: "$DIR/pki/kubelet.crt"
tlsPrivateKeyFile: "$DIR/pki/kubelet.key"
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true  # check the kernel settings, never write them
oomScoreAdj: $(cat /proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
volumePluginDir: "$DIR/volume-plugins"
# The disk is shared and a collected image cannot be pulled again: no eviction, no image GC.
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
E
  cat >proxy.yaml <<E
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$DIR/proxy.conf"}
mode: iptables
clusterCIDR: $POD_NET
oomScoreAdj: $(cat /proc/self/oom_score_adj)
conntrack: {maxPerCore: 0}  # the table's size is host-wide
E
}

# ---------------------------------------------------------------- inside the namespaces

isolate() { # -n keeps mount from making a directory in the host's /run
  hostname "$NODE"
  # Our own view of /sys, in which each cgroup tree starts at the cgroup made for us.
  umount -n -R /sys
  mount -n -t sysfs -o ro sysfs /sys
  mount -n -t tmpfs tmpfs /sys/fs/cgroup
  local controllers setting
  while read -r controllers _; do
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -n -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}"
  done <cgroups
  # Host-wide sysctls become read-only, and kubelet reads the values it wants from plain files.
  for setting in vm kernel fs; do mount -n --bind -o ro "/proc/sys/$setting" "/proc/sys/$setting"; done
  mkdir sysctl
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"sysctl/${setting//\//.}"
    mount -n --bind "sysctl/${setting//\//.}" "/proc/sys/${setting%=*}"
  done
  mount -n --bind resolv.conf /etc/resolv.conf
  mount -n -t tmpfs tmpfs /run
  mount -n --bind var-lib /var/lib
  mount -n --bind var-log /var/log
  mount -n --make-rshared /  # shared among our own mounts only: unshare already cut the tie to the host

  ip link set lo up
  ip link add cni0 address 02:00:00:00:00:01 type bridge  # fixed, or it changes as pods come and go
  ip addr add "$NODE_IP/${POD_NET#*/}" dev cni0
  ip link set cni0 up
  ip route add "$SVC_NET" dev cni0  # there is no default route
  echo 1 >/proc/sys/net/ipv4/ip_forward  # these two are per network namespace
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}
spawn() { "$@" >"log/$1.log" 2>&1 & }
keep_running() { # restarts a daemon after a pause that is long enough for clients to notice
  while :; do
    "$@" >>"log/$1.log" 2>&1 &
    echo $! >"$1.pid"
    wait $! || sleep 12
  done &
}
node_ready() { api "/api/v1/nodes/$NODE" | tr -d ' \n' | grep '"reason":"KubeletReady"'; }
node_usable() {
  local node; node=$(api "/api/v1/nodes/$NODE" | tr -d ' \n')
  [[ $node != *'"taints":['* ]]
}
boot() {
  [ $$ = 1 ] || die "boot is internal"
  cd "$DIR"
  isolate
  spawn etcd --data-dir etcd --unsafe-no-fsync --logger zap --heartbeat-interval 50 --election-timeout 250 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
    --listen-peer-urls http://127.0.0.1:2380
  keep_running kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --service-cluster-ip-range "$SVC_NET" --authorization-mode Node,RBAC --allow-privileged \
    --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
    --client-ca-file pki/ca.crt --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file pki/sa.key \
    --service-account-signing-key-file pki/sa.key --kubelet-preferred-address-types InternalIP \
    --kubelet-certificate-authority pki/ca.crt --kubelet-client-certificate pki/admin.crt \
    --kubelet-client-key pki/admin.key --requestheader-client-ca-file pki/front-ca.crt \
    --requestheader-allowed-names front-proxy --requestheader-username-headers X-Remote-User \
    --requestheader-group-headers X-Remote-Group --requestheader-extra-headers-prefix X-Remote-Extra- \
    --proxy-client-cert-file pki/front.crt --proxy-client-key-file pki/front.key
  spawn containerd --config containerd.toml
  await containerd test -S "$CRI"
  ctr -n k8s.io images import pause.tar >/dev/null
  await apiserver api /readyz
  spawn kube-controller-manager --kubeconfig controllers.conf --leader-elect=false --secure-port 0 \
    --use-service-account-credentials --service-account-private-key-file pki/sa.key --root-ca-file pki/ca.crt \
    --flex-volume-plugin-dir volume-plugins --kube-api-qps 200 --kube-api-burst 300
  spawn kube-scheduler --kubeconfig scheduler.conf --leader-elect=false --secure-port 0
  spawn kubelet --config kubelet.yaml --kubeconfig kubelet.conf --node-ip "$NODE_IP"
  spawn coredns -conf Corefile
  await "node ready" node_ready
  spawn kube-proxy --config proxy.yaml
  k patch node "$NODE" --subresource status --type merge -p "$(
    r="{\"nvidia.com/gpu\": \"8\"}"
    echo "{\"status\": {\"capacity\": $r, \"allocatable\": $r}}")" >/dev/null
  await "default service account" api /api/v1/namespaces/default/serviceaccounts/default
  await "root CA config map" api /api/v1/namespaces/default/configmaps/kube-root-ca.crt
  await "node untainted" node_usable
  await "cluster IPs" curl -fs --noproxy '*' -m 0.3 --cacert pki/ca.crt "https://$API_SVC_IP/readyz"
  await "cluster DNS" getent hosts kubernetes.default.svc.cluster.local.
  touch ready
  exec catatonit -P  # stay as PID 1 and reap orphans; when it dies the kernel ends everything else
}

# ---------------------------------------------------------------- on the host

make_cgroups() { # one child of the caller's cgroup per hierarchy, so the caller's limits still hold
  local controllers path parent own
  while IFS=: read -r _ controllers path; do
    [ -n "$controllers" ] || continue
    parent=$(findmnt -fn -t cgroup -O "$controllers" -o TARGET)${path%/}
    own=$(mktemp -d "$parent/k8s-test.XXXXXX")
    echo "$controllers $own" >>cgroups
    if [ "$controllers" = cpuset ]; then
      cat "$parent/cpuset.cpus" >"$own/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$own/cpuset.mems"
    fi
    # By default the whole cluster would weigh as much as one busy process of another test.
    if [ -e "$own/cpu.shares" ]; then echo 4096 >"$own/cpu.shares"; fi
  done </proc/self/cgroup
}
up() {
  [ "$(id -u)" = 0 ] || die "needs root"
  local tool pid own deadline=$((SECONDS + 300))
  for tool in $NEEDED; do command -v "$tool" >/dev/null || die "$tool is not on PATH"; done
  grep -q :memory: /proc/self/cgroup || die "only cgroup v1 hosts are supported"
  case $DIR in /run/* | /var/lib/* | /var/log/*) die "$DIR would be hidden inside the cluster" ;; esac
  [ ! -e "$DIR" ] || die "$DIR already exists"
  CNI_PATH=${CNI_PATH:-$(dirname "$(dpkg -L containernetworking-plugins | grep '/host-local$')")}
  mkdir -p "$(dirname "$DIR")"
  mkdir -m 700 "$DIR"
  cd "$DIR"
  touch .test-cluster cgroups
  outer=
  trap 'tail -n 15 "$DIR"/log/*.log >&2 || true; [ -z "$outer" ] || kill -KILL "$outer" 2>/dev/null || true; down' EXIT
  write_files
  make_cgroups
  (
    while read -r _ own; do echo "$BASHPID" >"$own/cgroup.procs"; done <cgroups
    exec env -i PATH="$PATH" HOME="$DIR" \
      setsid unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc \
      bash "$SELF" boot "$DIR"
  ) </dev/null >log/boot.log 2>&1 &
  outer=$!
  until pid=$(pgrep -P "$outer"); do
    kill -0 "$outer" && ((SECONDS < deadline)) || die "could not make the namespaces"
    sleep 0.05
  done
  echo "$pid $(started_at "$pid")" >pid
  until [ -e ready ]; do
    init_pid >/dev/null && ((SECONDS < deadline)) || die "the cluster failed to start"
    sleep 0.1
  done
  trap - EXIT
  echo "ready in ${SECONDS}s"
}
down() {
  [ -e "$DIR" ] || return 0
  [ -e "$DIR/.test-cluster" ] || die "$DIR is not a cluster's state directory"
  local pid own deadline=$((SECONDS + 30))
  if pid=$(init_pid); then kill -KILL "$pid"; fi
  while read -r _ own; do # a cgroup can be removed only once its last process is gone
    until [ ! -d "$own" ] || find "$own" -depth -type d -exec rmdir {} + 2>/dev/null; do
      ((SECONDS < deadline)) || die "processes remain in $own"
      sleep 0.1
    done
  done <"$DIR/cgroups"
  rm -rf --one-file-system "$DIR"
}

[ $# -ge 2 ] || die "usage: cluster.sh up|down|load|ctr|bounce|exec DIR [ARG...]"
SELF=$(realpath "$0") VERB=$1 DIR=$(realpath -m "$2")
shift 2
case $VERB in
  up | down | boot) "$VERB" ;;
  load)
    pid=$(init_pid) || die "no cluster runs in $DIR"
    nsenter -t "$pid" --net --mount --pid ctr -n k8s.io images import - <"${1:?image archive}"
    ;;
  ctr)
    pid=$(init_pid) || die "no cluster runs in $DIR"
    nsenter -t "$pid" --net --mount --pid ctr -n k8s.io "$@"
    ;;
  bounce)
    pid=$(init_pid) || die "no cluster runs in $DIR"
    nsenter -t "$pid" --pid bash -c 'kill -KILL "$0"' "$(cat "$DIR/kube-apiserver.pid")"
    ;;
  exec)
    pid=$(init_pid) || die "no cluster runs in $DIR"
    export KUBECONFIG=$DIR/admin.conf KUBECACHEDIR=$DIR/kubectl-cache
    exec nsenter -t "$pid" --net unshare --mount \
      sh -c 'mount -n --bind "$0" /etc/resolv.conf && exec "$@"' "$DIR/resolv.conf" "$@"
    ;;
  *) die "unknown command $VERB" ;;
esac
