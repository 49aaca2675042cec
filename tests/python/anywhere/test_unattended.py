"""`--fail-on`, `--on-finding` and `--prometheus`."""

import json
import re
import urllib.request
from pathlib import Path

from running import ENDLESS, findings, has_figures, line_of, script, snapshot_when, started
from support import DSTOP, NAME, PATIENCE_S, Snapshot, dstop


def notifier():
    (program := Path("tell me; now")).write_text("#!/bin/sh\ncat >> told.jsonl\n")
    program.chmod(0o755)
    return f"--on-finding=./{program}"


def told():
    lines = Path("told.jsonl").read_text().splitlines() if Path("told.jsonl").exists() else []
    return findings({"findings": map(json.loads, lines)})


def test_a_stuck_job_that_ignores_sigterm_is_reported_once_and_ended():
    job = script("""
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for _ in range(20):
            step()
        threading.Event().wait()  # cause
    """)
    flags = ["--fail-on=non_finite,stall", notifier(), "--snapshot=end.json"]
    said = dstop("run", *flags, "--", *job, code=1).stderr
    assert line_of("# cause") in said.rpartition("--fail-on found")[2]
    [finding] = told()
    assert (finding["kind"], finding["run"], finding["rank"]) == ("stall", "job", 0)
    assert [it["kind"] for it in findings(Snapshot.read())] == ["stall"]


def test_a_crash_is_reported_before_dstop_ends_and_keeps_its_exit_code():
    dstop("run", "--fail-on=stall", notifier(), "--", *script("step()\nsys.exit(7)"), code=7)
    assert [finding["kind"] for finding in told()] == ["crash"]


def test_a_healthy_job_is_left_alone_and_its_figures_are_served_on_loopback():
    flags = [f"--name={NAME}", "--fail-on=stall,crash", notifier(), "--prometheus=0"]
    with started(DSTOP, "run", *flags, "--", *script(ENDLESS)) as run:
        now = snapshot_when(has_figures)
        url = re.search(r"http://127\.0\.0\.1:\d+/metrics", Path("job.log").read_text())[0]
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
        figures = dict(re.findall(r'(?m)^dstop_(\w+)\{run="job"\} (.+)$', text.decode()))
        assert int(figures["step"]) >= now["step"] and float(figures["loss"]) > 0
        assert "findings" in figures and "tokens_per_second" not in figures
        Path("end").touch()
        assert run.wait(PATIENCE_S) == 0 and told() == []


def test_slips_are_refused_before_the_job_starts():
    for flag, remedy in [
        ("--fail-on=stal", "stall"),
        ("--on-finding=curl -d @- x", "no arguments"),
        ("--prometheus=web", "write a port"),
    ]:
        assert remedy in dstop("run", flag, "--", "touch", "ran", code=2).stderr
    assert not Path("ran").exists()
