#!/usr/bin/env bash
# network.sh COMMAND...            runs COMMAND on node0 of this network; 77 if it cannot be made
# network.sh --on HOST COMMAND...  from there, runs COMMAND on a host
#
#   node0 10.1.0.2, fd01::2 --- router --- node1 10.2.0.2, fd02::2
#   twin0 10.3.0.1 --- twin1 10.3.0.2, on their eth1; their eth0 leads nowhere
#
# The network has no way out. It lives in namespaces without names outside, and the kernel removes
# it, with every process in it, when COMMAND ends.
set -euo pipefail
self=$(realpath "$0")
PATH=$PATH:/usr/sbin:/sbin

at() { nsenter "--net=/run/$1.net" "${@:2}"; }

# The namespace of this shell is the router.
attach() {
  local host=$1 subnet=$2
  ip link add name "$host" type veth peer name eth0 netns "/run/$host.net"
  ip address add "10.$subnet.0.1/24" dev "$host"
  ip address add "fd0$subnet::1/64" dev "$host" nodad
  ip link set "$host" up
  at "$host" ip -batch - <<END
address add 10.$subnet.0.2/24 dev eth0
address add fd0$subnet::2/64 dev eth0 nodad
link set eth0 up
route add default via 10.$subnet.0.1
route add default via fd0$subnet::1
END
}

build() {
  mount -t tmpfs tmpfs /run
  # Names come from each host's own file, never from a server.
  echo 'hosts: files' >/run/nsswitch.conf
  mount --bind /run/nsswitch.conf /etc/nsswitch.conf
  for host in node0 node1 twin0 twin1; do
    touch "/run/$host.net"
    unshare "--net=/run/$host.net" ip link set lo up
    # Debian gives a machine's own name this address.
    printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$host" >"/run/$host.hosts"
  done
  printf '10.1.0.2 node0\nfd01::2 node0-v6\n' >>/run/node1.hosts
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
  # The router cannot look for neighbours until its own addresses have been checked.
  echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
  attach node0 1
  attach node1 2
  for link in 0 1; do
    ip link add name "eth$link" netns /run/twin0.net type veth \
      peer name "eth$link" netns /run/twin1.net
  done
  for twin in 0 1; do
    at "twin$twin" ip -batch - <<END
address add 192.168.$twin.1/24 dev eth0
address add 10.3.0.$((twin + 1))/24 dev eth1
link set eth0 up
link set eth1 up
END
  done
}

case $1 in
  --on)
    # shellcheck disable=SC2016 # the inner shell expands these
    exec nsenter "--net=/run/$2.net" unshare --mount \
      sh -c 'mount --bind "/run/$0.hosts" /etc/hosts && exec "$@"' "${@:2}"
    ;;
  --inside)
    build
    BERTH_TEST_NETWORK=$self "$self" --on node0 "${@:2}"
    exit
    ;;
esac

# Root may be allowed all of these but a user namespace, and others need one.
probe='mount -t tmpfs tmpfs /run && ip link add name one type veth peer name two &&
  echo 1 >/proc/sys/net/ipv6/conf/all/forwarding && nsenter --version'
for user in --propagation=private --map-root-user; do
  isolated=(unshare "$user" --net --mount --pid --fork --kill-child --mount-proc)
  if reason=$("${isolated[@]}" sh -c "$probe" 2>&1); then
    exec timeout --signal=KILL 600 "${isolated[@]}" "$self" --inside "$@"
  fi
done
echo "skipped: this needs ip, from iproute2, and the right to make network namespaces: $reason"
exit 77
