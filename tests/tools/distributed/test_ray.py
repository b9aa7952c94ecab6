"""Runs ray_scenarios.py where there is no network but loopback."""

import importlib.util
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import loopback

HERE = Path(__file__).parent
TRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-s", "200", "-e", "signal=none"]
CALLS = "trace=bind,connect,sendto,sendmsg,sendmmsg,execve"
ATTEMPTS = 4


def skip(reason):
    """CI sets the variable where it has seen that these tests can run."""
    (pytest.fail if os.environ.get("TENSORKILN_TEST_RAY") else pytest.skip)(reason)


def exit_status(command, environment):
    """The command starts again if strace loses a race with a thread, which leaves Ray hanging."""
    limited = ["timeout", "--foreground", "--signal=KILL", "600", *command]
    for _ in range(ATTEMPTS):
        with subprocess.Popen(
            limited, env=environment, stderr=subprocess.PIPE, text=True, process_group=0
        ) as process:
            for line in process.stderr:
                sys.stderr.write(line)
                if line.startswith("strace: ptrace("):
                    os.killpg(process.pid, signal.SIGKILL)
                    break
            else:
                return process.wait()
    pytest.fail(f"strace failed {ATTEMPTS} times")


@pytest.fixture
def scenario(tmp_path):
    if not importlib.util.find_spec("ray"):
        skip("the extra `ray` is not installed")
    if reason := loopback.why_not():
        skip(f"cannot make a network namespace: {reason}")

    def run(name, *wrapper):
        (home := tmp_path / "home").mkdir()
        path = os.pathsep.join(filter(None, sys.path))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--durations=9",
            "--tb=short",
            "-pno:cacheprovider",
        ]
        command += [f"--basetemp={tmp_path / 'files'}", f"{HERE / 'ray_scenarios.py'}::{name}"]
        isolated = loopback.isolated(*wrapper, *command)
        environment = os.environ | {"HOME": str(home), "PYTHONPATH": path}
        assert exit_status(isolated, environment) == 0
        assert not list(home.iterdir())

    return run


def endpoints(trace):
    """Each call that names an IP address, with the address and the port."""
    pattern = r'(\w+)\(\d+, .*?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    for call, port, text in re.findall(pattern, trace):
        yield call, ipaddress.ip_address(text.removeprefix("::ffff:")), int(port)


def strays(trace):
    """A name server on loopback would pass the question on."""
    return [x for x in endpoints(trace) if not x[1].is_loopback or x[2] == 53]


def test_a_ray_that_we_start_keeps_to_loopback(scenario, tmp_path):
    if not shutil.which("strace"):
        skip("there is no strace")
    scenario("test_local", *TRACE, "-e", CALLS, "-o", tmp_path / "trace")
    trace = (tmp_path / "trace").read_text()
    # The process that would ask for metadata and send reports was watched.
    assert "dashboard/dashboard.py" in trace
    assert {"bind", "connect"} <= {call for call, _, _ in endpoints(trace)}
    assert strays(trace) == []


def test_only_a_failure_of_strace_starts_a_command_again(tmp_path):
    script = 'test -e "$0" && exit 7; : > "$0"; echo "strace: ptrace(" >&2; sleep 600'
    assert exit_status(["sh", "-c", script, tmp_path / "started"], os.environ) == 7


def test_stray_calls_are_seen_in_a_trace():
    v4 = '7 {}(3, {{sa_family=AF_INET, sin_port=htons({}), sin_addr=inet_addr("{}")}}, 16) = -1'
    v6 = '7 bind(3, {{sin6_port=htons(0), inet_pton(AF_INET6, "{}", &sin6_addr)}}, 28) = 0'
    bad = [("connect", 80, "192.0.2.1"), ("bind", 0, "0.0.0.0"), ("sendto", 53, "127.0.0.53")]
    assert all(strays(line) for line in [*(v4.format(*x) for x in bad), v6.format("::")])
    assert not strays(v4.format("connect", 80, "127.0.0.1") + v6.format("::ffff:127.0.0.1"))


def test_on_a_cluster(scenario):
    scenario("TestCluster")
