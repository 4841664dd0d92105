#!/bin/bash
# isolated.sh COMMAND...: as root, run it with loopback as its only network, and let no process or mount outlive it.
unshare --net --pid --fork --mount-proc ip link set lo up 2>/dev/null || exec "$@"
# SLURM resolves no name while 127.0.0.1 is the only address.
exec unshare --net --pid --fork --kill-child --mount-proc \
    bash -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && "$@"; exit' isolated "$@"
