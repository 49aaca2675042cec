//! The supervisor's side of the protocol, with the test itself playing the ranks.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{DSTOP, PATIENCE, Run, Sandbox, finish, signal, wait_for};

/// A run whose job does nothing, so that its only sources are the test's.
fn idle_run(sandbox: &Sandbox) -> Run<'_> {
    let command = sandbox.command(&["run", "--name", "idle", "--", "sleep", "600"]);
    let mut run = sandbox.spawn("idle", command);
    run.wait_until_it_answers(&["snapshot", "first.json"]);
    run
}

struct Peer(BufReader<UnixStream>);

impl Peer {
    fn connect(sandbox: &Sandbox) -> Self {
        let socket = sandbox.runtime_dir().join("idle.run/socket");
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    fn rank(sandbox: &Sandbox, rank: u32, world: u32) -> Self {
        let mut peer = Self::connect(sandbox);
        peer.send(json!({"hello": {
            "version": 1, "source": "python", "rank": rank, "world": world, "stage": 0,
            "replica": rank, "pid": 1000 + rank, "host": "here", "clock_ns": 0, "kinds": ["flops"],
            "verbs": ["attach", "pause", "trace"], "versions": {},
        }}));
        peer.send(json!({"modules": [{"path": "", "type": "Net"}, {"path": "a\u{1b}[2J注"}]}));
        peer.send(json!({"hooks": [{"kind": "flops", "module": "a\u{1b}[2J注", "owner": "user"}]}));
        peer
    }

    fn send(&mut self, message: Value) {
        self.0.get_mut().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    /// `null` once the supervisor has closed the connection.
    fn read(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap_or_default()
    }

    fn reply(&mut self, order: &Value, outcome: Value) {
        self.send(json!({"reply": {"id": order["id"], "outcome": outcome}}));
    }
}

fn wait_for_log(run: &Run, text: &str) {
    wait_for(text, || run.log().contains(text).then_some(()));
}

#[test]
fn every_rank_gets_the_same_orders_and_the_last_reply_ends_a_verb() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let (mut first, mut second) = (Peer::rank(&sandbox, 0, 2), Peer::rank(&sandbox, 1, 2));
    let remote = sandbox.remote("idle");
    thread::scope(|scope| {
        let verbs = ["a", "b", "c"].map(|pattern| {
            let remote = &remote;
            scope.spawn(move || remote.ctl(&["attach", "flops", pattern]))
        });
        let orders = [(); 3].map(|()| first.read());
        assert_eq!(orders, [(); 3].map(|()| second.read()));
        orders.iter().for_each(|order| first.reply(order, json!({"Ok": {"text": "from 0"}})));

        // The second rank is stuck: these answer all the same, and the verbs do not.
        assert_eq!(run.hooks().len(), 1);
        assert_eq!(run.snapshot()["ranks"].as_array().unwrap().len(), 2);
        assert!(!verbs.iter().any(|verb| verb.is_finished()));

        for order in &orders {
            match order["command"]["pattern"].as_str().unwrap() {
                "a" => second.reply(order, json!({"Ok": {"text": "from 1"}})),
                "b" => second.reply(order, json!({"Err": {"code": 2, "message": "no match"}})),
                _ => {}
            }
        }
        drop(second);
        let [a, b, c] = verbs.map(|verb| verb.join().unwrap());
        assert_eq!(a.ok(), "from 0\n");
        assert!(b.fails(2).contains("no match"));
        assert!(c.fails(1).contains("rank 1 ended before it could answer"));
    });
}

#[test]
fn a_verb_that_the_source_lacks_is_refused() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let _rank = Peer::rank(&sandbox, 0, 1);
    let message = run.ctl(&["unshard"]).fails(1);
    assert!(message.contains("does not offer `unshard`; it offers: attach, pause"), "{message}");
}

#[test]
fn escape_codes_in_names_and_logs_stay_text() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 1);
    rank.send(json!({"log": "\u{1b}]0;title\u{7}注意"}));
    wait_for_log(&run, r"\x1b]0;title\x07注意");
    let table = run.ctl(&["hooks"]).ok();
    assert!(table.contains(r"a\x1b[2J注") && !(table + &run.log()).contains('\x1b'));
}

#[test]
fn bad_sources_are_turned_away_and_the_run_goes_on() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 1);
    run.hooks();
    rank.send(json!({"no_such_event": 1}));
    rank.send(json!({"log": "still heard"}));
    wait_for_log(&run, "still heard");
    assert!(run.log().contains("from rank 0, a message cannot be understood"));

    assert_eq!(Peer::rank(&sandbox, 0, 1).read(), Value::Null);
    wait_for_log(&run, "another process is rank 0 already");
    assert_eq!(Peer::rank(&sandbox, 7, u32::MAX).read(), Value::Null);

    let endless = vec![b' '; 1 << 20];
    assert!((0..100).any(|_| rank.0.get_mut().write_all(&endless).is_err()));
    wait_for_log(&run, "longer than the limit of 64.0 MiB");
    assert_eq!(run.snapshot()["ranks"].as_array().unwrap().len(), 1);
}

#[test]
fn a_viewer_that_stops_reading_holds_nothing_up_and_nothing_piles_up() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 1);
    let mut viewer = Peer::connect(&sandbox);
    viewer.send(json!({"client": {"version": 2}}));
    viewer.send(json!("watch"));
    assert!(viewer.read()["snapshot"].is_object());
    viewer.send(json!("watch"));

    for step in 1..=3000 {
        rank.send(json!({"report": {"steps": [{"step": step, "time_ns": 1000}]}}));
        if step % 500 == 0 {
            run.snapshot_when("the step", |snapshot| snapshot["step"] == step);
        }
    }
    // All that waits for it is the one update that it asked for.
    viewer.send(json!("summary"));
    assert!(viewer.read()["delta"].is_object());
    assert_eq!(viewer.read()["summary"]["step"], 3000);
}

#[test]
fn a_screen_that_has_followed_a_run_writes_the_snapshot_that_ctl_gets() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 1);
    let mut screen = sandbox.terminal(&["attach", "idle"]);
    rank.send(json!({"run": {"total_steps": 9}}));
    for step in 1..=4 {
        let flops = json!({"forward": step, "backward": 2, "recompute": 0});
        let sample = json!({"step": step, "phases": {"forward": 5}, "modules": [{"module": 1, "flops": flops}]});
        rank.send(json!({"log": format!("line {step}")}));
        rank.send(json!({"report": {"steps": [{"step": step, "loss": 0.5}], "sample": sample}}));
        screen.wait_for(&format!("step {step}/9"));
    }
    screen.press("w");
    screen.wait_for("wrote");
    let (mut written, mut whole) =
        (sandbox.json("dstop-runs/idle/snapshot-4.json"), run.snapshot());
    // Readings of GPUs go on arriving on a machine that has any.
    for snapshot in [&mut written, &mut whole] {
        snapshot["at_ns"].take();
        snapshot["hardware"]["gpus"].take();
    }
    assert_eq!(written["modules"][1]["flops"]["forward"], 4);
    assert_eq!(written, whole);
}

#[test]
fn a_source_that_stops_in_the_middle_of_a_line_holds_up_no_other() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let (mut slow, mut other) = (Peer::rank(&sandbox, 0, 2), Peer::rank(&sandbox, 1, 2));
    slow.0.get_mut().write_all(br#"{"log": "two ha"#).unwrap();
    other.send(json!({"log": "meanwhile"}));
    wait_for_log(&run, "meanwhile");
    slow.0.get_mut().write_all(b"lves\"}\n{\"log\": \"last words\"}\n").unwrap();
    drop(slow);
    wait_for_log(&run, "[rank 0] two halves");
    wait_for_log(&run, "[rank 0] last words");
}

#[test]
fn only_its_user_can_enter_a_runs_private_folder() {
    let sandbox = Sandbox::new();
    let _run = idle_run(&sandbox);
    for folder in [sandbox.runtime_dir(), sandbox.runtime_dir().join("idle.run")] {
        assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
    }
}

#[test]
fn no_command_waits_on_a_stopped_supervisor() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 1);
    let (remote, remedy) = (sandbox.remote("idle"), format!("kill -CONT {}", run.pid()));
    thread::scope(|scope| {
        let under_way = scope.spawn(|| remote.ctl(&["pause"]));
        rank.read();
        signal(run.pid(), Signal::STOP);
        let message = under_way.join().unwrap().fails(1);
        assert!(message.contains(&remedy) && message.contains("still take effect"), "{message}");
    });
    assert!(run.ctl(&["stop"]).fails(1).contains(&remedy));
    assert!(sandbox.dstop(&["ls"]).ok().contains("suspended"));
    let mut visitor = sandbox.terminal_of(200, 24, &[DSTOP, "attach"]);
    assert_eq!(visitor.wait(), 1);
    assert!(visitor.text().contains(&remedy), "{}", visitor.text());

    // The refused `stop` was never sent.
    signal(run.pid(), Signal::CONT);
    assert_eq!(run.snapshot()["state"], "loading");
}

#[test]
fn an_output_that_is_a_stream_is_added_to() {
    let sandbox = Sandbox::new();
    let _run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 1);
    thread::spawn(move || {
        while let order @ Value::Object(_) = rank.read() {
            rank.reply(&order, json!({"Ok": {"text": ""}}));
        }
    });
    std::os::unix::fs::symlink("/dev/stdout", sandbox.path("link")).unwrap();
    for (command, key) in [
        ("run --snapshot /dev/stdout true", "schema"),
        ("run --snapshot link true", "schema"),
        ("ctl idle snapshot /dev/stdout", "schema"),
        ("ctl idle snapshot /dev/stdout | cat", "schema"),
        ("ctl idle snapshot /dev/stderr 2>&1 >/dev/null", "schema"),
        ("ctl idle snapshot /dev/fd/3 3>&1 >/dev/null", "schema"),
        ("ctl idle trace /dev/stdout", "traceEvents"),
    ] {
        // Other descriptors than the standard two need a file that is opened for appending.
        let redirect = if command.contains("fd/3") { ">>" } else { ">" };
        let script =
            format!(r#": >log; {{ echo before; "$0" {command}; echo after; }} {redirect}log"#);
        let mut shell = sandbox.program("sh");
        shell.args(["-c", &script, DSTOP]);
        finish(shell).ok();
        let log = sandbox.read("log");
        let between = log.strip_prefix("before\n").and_then(|log| log.strip_suffix("after\n"));
        let written: Value = serde_json::from_str(between.expect(command)).expect(command);
        assert!(written.get(key).is_some(), "{command}");
    }
}

#[test]
fn a_jobs_device_and_backend_are_named_and_its_findings_redacted() {
    let sandbox = Sandbox::new();
    let run = idle_run(&sandbox);
    let mut rank = Peer::rank(&sandbox, 0, 2);
    rank.send(json!({"placement": {"backend": "nccl"}}));
    rank.send(json!({"device": {"id": "cuda:0", "name": "A card"}}));
    wait_for_log(&run, "dstop: rank 0 of 2 trains on cuda:0 (A card), backend nccl");
    rank.send(json!({"fact": {"agent_off": {"reason": "at s3://me:hunter2@x/y"}}}));
    wait_for_log(&run, "at s3://me:[redacted]@x/y");
    assert!(!run.snapshot().to_string().contains("hunter2"));
}
