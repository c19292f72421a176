#!/usr/bin/env bash
# Runs a program under torchrun on two hosts: private network namespaces on this machine, joined by
# a virtual cable, with half of the cores each.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin"

if [ $# -eq 0 ]; then
    echo "usage: [PYTHON=python3] [GBIT=rate] $0 PROGRAM.py [ARGUMENTS]" >&2
    exit 2
fi
if [ -z "${EMBEDLINE_FIRST_HOST:-}" ]; then
    for tool in unshare nsenter taskset ip tc; do
        command -v $tool >/dev/null || { echo "error: no $tool. Install iproute2 and util-linux." >&2; exit 2; }
    done
    [ "$(id -u)" = 0 ] && user=() || user=(--map-root-user)
    # When the first process of a PID namespace ends, so do all the others in it.
    EMBEDLINE_FIRST_HOST=1 exec unshare "${user[@]}" --net --pid --mount-proc --kill-child bash "$0" "$@"
fi
trap 'exit 130' INT
trap 'exit 143' TERM

read -r second < <(unshare --net sh -c 'echo $$; exec sleep infinity')
hosts=($$ "$second")
ip link add cable0 type veth peer name cable1 netns "$second"

python=${PYTHON:-python3}
for host in 0 1; do
    there=(nsenter --net --target "${hosts[host]}")
    "${there[@]}" ip address add "10.0.0.$((host + 1))/24" dev cable$host
    "${there[@]}" ip link set lo up
    "${there[@]}" ip link set cable$host up
    if [ -n "${GBIT:-}" ]; then
        "${there[@]}" tc qdisc add dev cable$host root tbf rate "${GBIT}gbit" burst 1mb latency 100ms
    fi
done
for host in 0 1; do
    cores=$("$python" -c "import os; c = sorted(os.sched_getaffinity(0)); print(*c[$host::2] or c, sep=',')")
    GLOO_SOCKET_IFNAME=cable$host nsenter --net --target "${hosts[host]}" taskset -c "$cores" \
        "$python" -m torch.distributed.run --nnodes 2 --node-rank $host \
        --master-addr 10.0.0.1 --master-port 29500 "$@" &
done
wait -n
wait -n
