"""Runs what starts Ray in a network namespace that has only loopback."""

import functools
import shutil
import socket
import subprocess
import sys

# With its own process ids too, nothing that starts in it outlives it. Containers may forbid that.
_OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]
_RAISE_LOOPBACK = ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"]


@functools.cache
def _unshare():
    ways = [
        ["unshare", "--net", *user, *processes]
        for processes in (_OWN_PROCESSES, [])
        for user in ([], ["--map-root-user"])
    ]
    working = (x for x in ways if not subprocess.run([*x, "true"], capture_output=True).returncode)
    return next(working, ways[-1])


def isolated(*command):
    return [*_unshare(), *_RAISE_LOOPBACK, *map(str, command)]


def require_loopback_only():
    names = [name for _, name in socket.if_nameindex()]
    if names != ["lo"]:
        sys.exit(f"Ray may start only where lo is the one interface, but there are {names}")


@functools.cache
def why_not():
    """Why no such namespace can be made here, or None."""
    if not shutil.which("unshare"):
        return "there is no unshare"
    done = subprocess.run(isolated(sys.executable, __file__), capture_output=True, text=True)
    return (done.stderr.strip() or "unshare fails") if done.returncode else None


if __name__ == "__main__":
    require_loopback_only()
