#!/bin/sh
# Run inside `unshare --map-root-user --net --mount`: makes the network namespaces host0 and host1, joins them
# by a cable, and runs its arguments. All of it vanishes with the last process.
set -eu
mount -t tmpfs none /run
ip link set lo up
ip link add name cable0 type veth peer name cable1
for n in 0 1; do
    ip netns add host$n
    ip link set cable$n netns host$n
    ip -n host$n link set cable$n name cable
    ip -n host$n address add 192.0.2.$((n + 1))/24 dev cable
    ip -n host$n link set cable up
    ip -n host$n link set lo up
done
exec "$@"
