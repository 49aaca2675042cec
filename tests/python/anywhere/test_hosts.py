"""One job on two hosts: network namespaces of the test's own, joined by a veth pair."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from running import (
    FORWARD_FLOPS,
    findings,
    has_figures,
    line_of,
    more_steps,
    script,
    snapshot_when,
    started,
)
from support import DSTOP, NAME, PATIENCE_S, Snapshot, dstop, wait_for

#: Training has a network of its own, so that a test can cut only dstop's and the store's.
NETWORKS = {"wire": "10.9.0", "fabric": "10.9.1"}


class Hosts:
    def __init__(self, stack):
        self.stack, self.holders = stack, []
        self.hold("unshare", "-rnu")
        self.hold(*self.on(0), "unshare", "-nu")
        for device, network in NETWORKS.items():
            peer = f"peer name {device} netns {self.holders[1]}"
            self.shell(0, f"ip link add {device} type veth {peer}")
            for host in 0, 1:
                self.shell(host, f"ip address add {network}.{host + 1}/24 dev {device}")
                self.shell(host, f"ip link set {device} up")
        for host in 0, 1:
            self.shell(host, f"hostname host{host} && ip link set lo up")

    def hold(self, *unshare):
        log = f"namespace-{len(self.holders)}.log"
        holder = started(*unshare, "sh", "-c", "echo ready && exec sleep 3600", log=log)
        self.holders.append(self.stack.enter_context(holder).pid)
        said = wait_for(Path(log).read_text)
        assert said == "ready\n", "allow user namespaces, or set DSTOP_SKIP_TESTS=namespaces"

    def on(self, host):
        return ["nsenter", "--preserve-credentials", "-U", "-n", "-u", f"-t{self.holders[host]}"]

    def shell(self, host, line):
        return subprocess.check_output([*self.on(host), "sh", "-c", line], text=True)

    def run(self, body, *flags, launcher=False):
        """Starts `dstop run` on each host, with torchrun or else as `srun` would."""
        job = script(body)

        def start(host):
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "fabric"}
            if launcher:
                place = [f"--node-rank={host}", "--master-addr=10.9.0.1", "--nnodes=2"]
                command = [sys.executable, "-m", "torch.distributed.run", *place, "job.py"]
            else:
                command = job
                environment |= {"RANK": str(host), "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
                environment |= {"MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500"}
            name = NAME if host == 0 else "second"
            watch = [DSTOP, "run", f"--name={name}", "--snapshot=end.json", *flags, "--"]
            run = started(*self.on(host), *watch, *command, log=f"{host}.log", env=environment)
            return self.stack.enter_context(run)

        return start(0), start(1)


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        yield Hosts(stack)


def is_whole(now):
    return has_figures(now) and now["steps"][-1]["samples"] == 32


def test_the_first_host_shows_and_controls_all_and_training_outlasts_a_partition(hosts):
    first, second = hosts.run("while True:\n    step()", launcher=True)
    now = snapshot_when(lambda it: is_whole(it) and it.flops()[0] == 2 * FORWARD_FLOPS)
    assert [rank["host"] for rank in now["ranks"]] == ["host0", "host1"]
    listening = [it for it in hosts.shell(0, "ss -Hltnp").splitlines() if '"dstop"' in it]
    assert [it.split()[3].partition(":")[0] for it in listening] == ["10.9.0.1"]
    assert '"dstop"' not in hosts.shell(1, "ss -Hltnp")
    dstop("ctl", NAME, "detach", "all", "**")
    assert not snapshot_when(has_hooks_listed, "second").hooks("user")

    hosts.shell(1, "ip link set wire down")
    now = snapshot_when(lambda it: it.findings("host_lost") and it["steps"][-1]["samples"] is None)
    [lost] = findings(now)
    assert (lost["host"], lost["rank"], lost["severity"]) == ("host1", 1, "warning")
    more_steps()
    hosts.shell(1, "ip link set wire up")
    snapshot_when(lambda it: it["step"] > now["step"] and it["steps"][-1]["samples"] == 32)
    dstop("ctl", NAME, "attach", "flops", "**")
    assert snapshot_when(has_hooks_listed, "second").hooks("user")

    dstop("ctl", NAME, "stop")
    assert (first.wait(PATIENCE_S), second.wait(PATIENCE_S)) == (0, 0)
    assert len(Snapshot.read()["ranks"]) == 2


def has_hooks_listed(now):
    return bool(now["modules"])


def test_a_stall_on_another_host_is_blamed_there_and_ends_both(hosts):
    body = """
        while not (asked("hang") and RANK == 1):
            step()
        threading.Event().wait()  # cause
    """
    first, second = hosts.run(body, "--fail-on=stall")
    snapshot_when(is_whole)
    Path("hang").touch()
    assert (first.wait(PATIENCE_S), second.wait(PATIENCE_S)) == (1, 1)
    [stall] = findings(Snapshot.read())
    assert (stall["kind"], stall["rank"], stall["host"]) == ("stall", 1, "host1")
    assert stall["source"].endswith(line_of("# cause")) and "rank 0 waits" in stall["message"]


def test_a_crash_on_another_host_is_the_first_cause(hosts):
    body = "while not (asked('end') and RANK == 1):\n    step()\nraise KeyError(7)  # cause"
    first, _ = hosts.run(body)
    snapshot_when(is_whole)
    Path("end").touch()
    assert first.wait(PATIENCE_S) == 1
    last_words = Path("0.log").read_text().rpartition("first cause:")[2]
    assert all(it in last_words for it in ("Rank 1 raised KeyError", "host1", line_of("# cause")))


def test_a_host_that_dies_is_named(hosts):
    first, _ = hosts.run("while True:\n    step()", "--fail-on=host_lost")
    snapshot_when(is_whole)
    hosts.shell(1, "ip link set wire down && ip link set fabric down")
    assert first.wait(PATIENCE_S) == 1
    lost = Snapshot.read()["findings"][0]
    assert (lost["kind"], lost["host"], lost["severity"]) == ("host_lost", "host1", "error")
