//! `dstop rank` on two hosts: network namespaces of the test's own, joined by a veth pair.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{
    DSTOP, ENDLESS, GRID, Run, Sandbox, findings, finish, opted_out_of, rank_pids, signal,
    wait_for, wait_until_dead,
};

struct Hosts<'a> {
    sandbox: &'a Sandbox,
    /// Idle processes that keep the namespaces in being.
    holders: Vec<Run<'a>>,
}

impl<'a> Hosts<'a> {
    /// `None` if the user has opted out of these tests.
    fn new(sandbox: &'a Sandbox) -> Option<Self> {
        if opted_out_of("namespaces") {
            return None;
        }
        let probe = "unshare -rnu ip link add type veth && command -v nsenter";
        assert!(
            Command::new("sh").args(["-c", probe]).output().unwrap().status.success(),
            "`{probe}` fails here; install iproute2 and allow user namespaces, or set \
             DSTOP_SKIP_TESTS=namespaces"
        );
        let mut hosts = Self { sandbox, holders: Vec::new() };
        hosts.hold(sandbox.program("unshare"), &["-rnu"]);
        hosts.hold(hosts.on(0, "unshare"), &["-nu"]);
        let second = hosts.holders[1].pid();
        hosts.shell(0, &format!("ip link add wire type veth peer name wire netns {second}"));
        for host in 0..2 {
            hosts.shell(host, &format!("ip address add 10.9.0.{}/24 dev wire", host + 1));
            hosts.shell(host, &format!("hostname host{host}"));
            hosts.shell(host, "ip link set wire up && ip link set lo up");
        }
        Some(hosts)
    }

    fn hold(&mut self, mut unshare: Command, flags: &[&str]) {
        unshare.args(flags).args(["sh", "-c", "echo ready && exec sleep 3600"]);
        let holder = self.sandbox.spawn("namespace", unshare);
        wait_for("a namespace", || holder.log().contains("ready").then_some(()));
        self.holders.push(holder);
    }

    fn on(&self, host: usize, program: &str) -> Command {
        let mut command = self.sandbox.program("nsenter");
        let target = self.holders[host].pid().to_string();
        command.args(["--preserve-credentials", "-U", "-n", "-u", "-t", &target, program]);
        command
    }

    fn shell(&self, host: usize, script: &str) {
        let mut command = self.on(host, "sh");
        command.args(["-c", script]);
        finish(command).ok();
    }

    /// As `srun` would, with half of the ranks on each host.
    fn rank(&self, rank: usize, world: usize, args: &[&str]) -> Run<'a> {
        let mut command = self.on(rank / (world / 2), DSTOP);
        command.args(["rank", "--name=job"]).args(args);
        command.envs([("MASTER_ADDR", "10.9.0.1"), ("MASTER_PORT", "29500")]);
        let place = [("PROCID", rank), ("NTASKS", world), ("LOCALID", rank % (world / 2))];
        command.envs(place.map(|(name, value)| (format!("SLURM_{name}"), value.to_string())));
        self.sandbox.spawn("job", command)
    }

    fn endless_pair(&self) -> [Run<'a>; 2] {
        let args = [&ENDLESS[..], &["--set=parallel.data=2"]].concat();
        let mut ranks = [0, 1].map(|rank| self.rank(rank, 2, &args));
        ranks[0].wait_until_ready();
        ranks
    }
}

#[test]
fn two_hosts_train_exactly_as_one_does() {
    let sandbox = Sandbox::tiny();
    let Some(hosts) = Hosts::new(&sandbox) else { return };
    let args = [&["train.toml", "--snapshot=two.json", "--export=two"][..], &GRID].concat();
    for mut rank in [3, 2, 1, 0].map(|rank| hosts.rank(rank, 4, &args)) {
        assert_eq!(rank.wait(), Some(0));
    }
    let (one, two) =
        (sandbox.train(&[&GRID[..], &["--export=one"]].concat()), sandbox.json("two.json"));
    assert_eq!(two["step"], 4);
    assert_eq!(one["modules"][0]["flops"], two["modules"][0]["flops"]);
    let weights = |side: &str| std::fs::read(sandbox.path(side).join("model.safetensors")).unwrap();
    assert!(weights("one") == weights("two"));
}

#[test]
fn a_job_saves_by_default_also_where_its_hosts_share_no_disk() {
    let sandbox = Sandbox::tiny();
    let Some(hosts) = Hosts::new(&sandbox) else { return };
    let train = |more: &dyn Fn(usize) -> String| {
        let start = |rank| {
            let words =
                format!("train.toml --set=parallel.data=2 --snapshot=end.json {}", more(rank));
            hosts.rank(rank, 2, &words.split_whitespace().collect::<Vec<_>>())
        };
        assert_eq!([0, 1].map(start).map(|mut rank| rank.wait()), [Some(0); 2]);
    };
    train(&|_| "--steps=2".into());
    train(&|_| "--resume".into());
    assert_eq!(sandbox.json("end.json")["resumed_from"], 2);

    train(&|rank| format!("--set=checkpoint.dir=disk-{rank}"));
    assert!(!sandbox.path("disk-1").exists());
    for file in ["step-4/rank-0.safetensors", "step-4/rank-1.safetensors"] {
        let [shared, sent] = ["dstop-runs/job-2/checkpoints", "disk-0"]
            .map(|folder| std::fs::read(sandbox.path(folder).join(file)).unwrap());
        assert!(shared == sent, "{file}");
    }
}

#[test]
fn rank_0s_host_shows_and_controls_the_whole_job() {
    let sandbox = Sandbox::tiny();
    let Some(hosts) = Hosts::new(&sandbox) else { return };
    let [mut leader, mut member] = hosts.endless_pair();
    assert_eq!(sandbox.live_runs(), [("job".into(), leader.pid())]);
    let pids = rank_pids(&leader.after_steps(2));
    for host in 0..2 {
        hosts.shell(host, &format!("! ss -Hltn | grep -v '10.9.0.{}:'", host + 1));
    }
    leader.ctl(&["detach", "all", "**"]).ok();
    assert!(leader.hooks().iter().all(|[owner, ..]| owner != "user"));
    leader.ctl(&["trace", "trace.json"]).ok();
    let trace = sandbox.json("trace.json");
    let [(start_0, end_0), (start_1, end_1)] = [0, 1].map(|rank| {
        let mut events = trace["traceEvents"].as_array().unwrap().iter();
        let is_step = |name: &Value| name.as_str().unwrap().starts_with("step ");
        let step = events.find(|e| e["pid"] == rank && is_step(&e["name"])).unwrap();
        let start = step["ts"].as_f64().unwrap();
        (start, start + step["dur"].as_f64().unwrap())
    });
    // Replicas meet in every step, so on aligned clocks their steps overlap (to within 20 ms).
    assert!(start_0.max(start_1) < end_0.min(end_1) + 20_000.0);

    hosts.shell(1, "ip link set wire down");
    leader.snapshot_when("a stall", |now| findings(now, "stall").iter().any(|s| s["rank"] == 1));
    hosts.shell(1, "ip link set wire up");
    leader.after_steps(2);

    // A signal on any host stops the job in good order.
    member.signal_group(Signal::TERM);
    assert_eq!((leader.wait(), member.wait()), (Some(0), Some(0)));
    wait_until_dead(&pids);
}

#[test]
fn a_death_on_either_host_ends_both() {
    type Victim = fn(&[Run; 2], &[u32]) -> u32;
    let deaths: [(Victim, usize, &str); 3] = [
        (|_, ranks| ranks[1], 0, "error: rank 1 on host1 was killed by SIGKILL"),
        (|parents, _| parents[1].pid(), 0, "error: rank 1 on host1 stopped answering"),
        (|parents, _| parents[0].pid(), 1, "error: lost contact with rank 0's host"),
    ];
    for (victim, survivor, account) in deaths {
        let sandbox = Sandbox::tiny();
        let Some(hosts) = Hosts::new(&sandbox) else { return };
        let mut parents = hosts.endless_pair();
        let pids = rank_pids(&parents[0].after_steps(2));
        signal(victim(&parents, &pids), Signal::KILL);
        assert_eq!(parents[survivor].wait(), Some(1));
        assert!(parents[survivor].log().contains(account));
        assert_ne!(parents[1 - survivor].wait(), Some(0));
        wait_until_dead(&pids);
    }
}

#[test]
fn hosts_whose_settings_differ_are_refused() {
    let sandbox = Sandbox::tiny();
    let Some(hosts) = Hosts::new(&sandbox) else { return };
    let start = |rank| {
        let seed = format!("--set=train.seed={rank}");
        hosts.rank(rank, 2, &["train.toml", "--set=parallel.data=2", &seed])
    };
    for mut rank in [0, 1].map(start) {
        assert_eq!(rank.wait(), Some(2));
        assert!(rank.log().contains("train.seed is 0 on rank 0 but 1 on rank 1"));
    }
}

#[test]
fn a_job_of_the_wrong_size_or_without_a_launcher_is_refused() {
    let sandbox = Sandbox::tiny();
    let mut command = sandbox.command(&["rank", "train.toml"]);
    command.env_remove("RANK").env_remove("SLURM_PROCID");
    assert!(finish(command).fails(2).contains("torchrun --no-python"));

    let mut command = sandbox.command(&["rank", "train.toml"]);
    command.envs([("RANK", "1"), ("WORLD_SIZE", "4"), ("LOCAL_RANK", "1")]);
    command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "0")]);
    assert!(finish(command).fails(2).contains("set parallel.data = 4"));
}
