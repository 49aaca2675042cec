//! Finds the ranks of a running job from what /proc shows, without touching them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use procfs::process::Process;

use crate::error::Failure;

/// How the names of a process group's threads begin.
const GROUP_THREADS: [&str; 3] = ["pt_gloo", "gloo_tcp", "pt_nccl"];
/// Words in the commands of launchers, and of helpers that import torch but never train.
const NOT_RANKS: [&str; 7] = [
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "deepspeed.launcher.launch",
    "accelerate",
    "deepspeed",
    "compile_worker",
];

/// The store or the Slurm step of a job, its size, and its network namespace.
type Rendezvous<'a> = ((&'a str, &'a str), Option<&'a str>, &'a Option<PathBuf>);

/// A process that has loaded PyTorch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TorchProcess {
    pub pid: u32,
    pub parent: u32,
    /// When it began, in ticks since boot, which tells it from a later process with its id.
    pub started: u64,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub folder: Option<PathBuf>,
    is_loader_worker: bool,
    is_in_group: bool,
    network: Option<PathBuf>,
}

/// The processes of one job on this host.
#[derive(Clone, Debug)]
pub struct Job {
    /// By rank. A rank that its environment does not number is numbered by its age.
    pub ranks: BTreeMap<u32, TorchProcess>,
    /// The ranks' own children, such as their loaders' workers.
    pub workers: Vec<TorchProcess>,
}

impl TorchProcess {
    fn read(process: &Process) -> Option<Self> {
        let stat = process.stat().ok().filter(|stat| stat.state != 'Z')?;
        let maps = fs::read(format!("/proc/{}/maps", process.pid)).ok()?;
        memchr::memmem::find(&maps, b"/libtorch_python.so")?;
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = process.environ().unwrap_or_default().into_iter();
        let mut threads =
            process.tasks().ok()?.filter_map(|task| Some(task.ok()?.stat().ok()?.comm));
        Some(Self {
            pid: process.pid as u32,
            parent: stat.ppid as u32,
            started: stat.starttime,
            command: process.cmdline().unwrap_or_default(),
            environment: environment.map(|(name, value)| (text(name), text(value))).collect(),
            folder: process.cwd().ok(),
            is_loader_worker: stat.comm == "pt_data_worker",
            is_in_group: threads.any(|name| GROUP_THREADS.iter().any(|it| name.starts_with(it))),
            network: fs::read_link(format!("/proc/{}/ns/net", process.pid)).ok(),
        })
    }

    pub fn is_alive(&self) -> bool {
        let stat = Process::new(self.pid as i32).and_then(|process| process.stat());
        stat.is_ok_and(|stat| stat.starttime == self.started && stat.state != 'Z')
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    /// A cluster may give a launcher itself a `RANK`, but only its workers a `LOCAL_RANK`.
    fn declared_rank(&self) -> Option<u32> {
        let local = self.variable("LOCAL_RANK").map(|it| self.variable("RANK").unwrap_or(it));
        let by_group = self.variable("RANK").or(self.variable("SLURM_PROCID"));
        local.or(by_group.filter(|_| self.is_in_group))?.parse().ok()
    }

    /// What the ranks of one job have in common, and those of no other job on this host.
    fn rendezvous(&self) -> Option<Rendezvous<'_>> {
        self.declared_rank()?;
        let store = self.variable("MASTER_ADDR").zip(self.variable("MASTER_PORT"));
        let step = self.variable("SLURM_JOB_ID").zip(self.variable("SLURM_STEP_ID"));
        Some((store.or(step)?, self.variable("WORLD_SIZE"), &self.network))
    }

    fn may_be_rank(&self) -> bool {
        let is_named =
            |word: &String| word.split('/').rev().take(2).any(|it| NOT_RANKS.contains(&it));
        let is_helper = !self.is_in_group && self.command.iter().take(4).any(is_named);
        !self.is_loader_worker && !is_helper
    }

    /// Whether the parent made this process as a part of its own job.
    fn belongs_to(&self, parent: &Self) -> bool {
        let is_spawned = self.command.iter().any(|word| word == "--multiprocessing-fork");
        let is_copy = self.command.get(1..) == parent.command.get(1..);
        is_spawned || is_copy || self.variable("LOCAL_RANK").is_some() || !self.may_be_rank()
    }
}

struct Host {
    processes: BTreeMap<u32, TorchProcess>,
    parents: BTreeMap<u32, u32>,
}

impl Host {
    fn read() -> Self {
        let (mut processes, mut parents) = (BTreeMap::new(), BTreeMap::new());
        for process in procfs::process::all_processes().into_iter().flatten().flatten() {
            parents.extend(process.stat().map(|stat| (stat.pid as u32, stat.ppid as u32)));
            processes.extend(TorchProcess::read(&process).map(|it| (it.pid, it)));
        }
        Self { processes, parents }
    }

    fn is_below(&self, pid: u32, root: u32) -> bool {
        let chain = std::iter::successors(Some(pid), |pid| self.parents.get(pid).copied());
        chain.take(self.parents.len() + 1).any(|it| it == root)
    }

    /// Goes up from a worker to its rank, and from a rank to its launcher.
    fn root_of(&self, mut pid: u32) -> u32 {
        while let Some(child) = self.processes.get(&pid)
            && let Some(parent) = self.processes.get(&child.parent)
            && child.belongs_to(parent)
            && (child.is_in_group || child.declared_rank().is_some() || !child.may_be_rank())
        {
            pid = parent.pid;
        }
        pid
    }

    fn job_of(&self, pid: u32) -> Option<Job> {
        let root = self.root_of(pid);
        let all = || self.processes.values();
        let mut family: Vec<_> = all().filter(|it| self.is_below(it.pid, root)).collect();
        family.sort_by_key(|it| (it.pid != pid, it.started, it.pid));
        let first = *family.iter().find(|it| it.may_be_rank())?;
        let rendezvous = family.iter().find_map(|it| it.rendezvous());
        // Under `srun`, ranks have no Python parent in common.
        let is_peer = |it: &TorchProcess| match it.rendezvous() {
            Some(own) => rendezvous.as_ref() == Some(&own),
            None => it.is_in_group && self.root_of(it.pid) == self.root_of(first.pid),
        };
        let is_peer = |it: &&TorchProcess| {
            is_peer(it) || (it.is_in_group && it.rendezvous().is_none() && it.parent == root)
        };
        let mut peers: Vec<_> = all().filter(|it| it.may_be_rank()).filter(is_peer).collect();
        // A rank's children inherit its number, but are younger.
        peers.sort_by_key(|it| (it.declared_rank().is_none(), it.started, it.pid));
        let mut ranks = BTreeMap::<u32, TorchProcess>::new();
        for peer in if peers.is_empty() { vec![first] } else { peers } {
            let free = (0..).find(|rank| !ranks.contains_key(rank));
            // The children of `mp.spawn` all inherit the number of their Slurm task or their pod.
            let is_sibling = |it: &TorchProcess| it.parent == peer.parent && peer.is_in_group;
            let own = peer.declared_rank().filter(|rank| !ranks.get(rank).is_some_and(is_sibling));
            ranks.entry(own.or(free)?).or_insert_with(|| peer.clone());
        }
        let pids: BTreeSet<_> = ranks.values().map(|it| it.pid).collect();
        let workers = all().filter(|it| pids.contains(&it.parent) && !pids.contains(&it.pid));
        Some(Job { workers: workers.cloned().collect(), ranks })
    }
}

impl Job {
    /// The job of a rank, of its launcher, of a script above those, or of a loader's worker.
    pub fn of(pid: u32) -> Result<Self, Failure> {
        Host::read().job_of(pid).ok_or_else(|| {
            Failure::usage(format!(
                "neither process {pid} nor any below it has loaded PyTorch; `dstop ls` lists \
                 those that have"
            ))
        })
    }

    /// Just this process, which has asked to be watched and may have yet to import torch.
    pub fn of_one(pid: u32) -> Result<Self, Failure> {
        let unknown = |error| Failure::usage(format!("cannot read process {pid}: {error}"));
        let process = Process::new(pid as i32).map_err(unknown)?;
        let only = TorchProcess {
            pid,
            started: process.stat().map_err(unknown)?.starttime,
            command: process.cmdline().unwrap_or_default(),
            folder: process.cwd().ok(),
            ..TorchProcess::default()
        };
        let only = TorchProcess::read(&process).unwrap_or(only);
        let ranks = BTreeMap::from([(only.declared_rank().unwrap_or(0), only)]);
        Ok(Self { ranks, workers: Vec::new() })
    }

    pub fn first(&self) -> &TorchProcess {
        self.ranks.values().next().expect("a job has a rank")
    }
}

/// Every job that this user may look at.
pub fn jobs() -> Vec<Job> {
    let (host, mut jobs) = (Host::read(), Vec::<Job>::new());
    let mut oldest_first: Vec<_> = host.processes.values().collect();
    oldest_first.sort_by_key(|it| (it.started, it.pid));
    for process in oldest_first.into_iter().filter(|it| it.may_be_rank()) {
        let has = |job: &Job, pid| job.ranks.values().chain(&job.workers).any(|it| it.pid == pid);
        if !jobs.iter().any(|job| has(job, process.pid)) {
            let job = host.job_of(process.pid);
            jobs.extend(job.filter(|new| !jobs.iter().any(|old| has(old, new.first().pid))));
        }
    }
    jobs
}

/// The processor time of a process's main thread, or `None` while that is stopped.
pub fn main_thread_ticks(pid: u32) -> Option<u64> {
    let stat = Process::new(pid as i32).ok()?.task_main_thread().ok()?.stat().ok()?;
    (!matches!(stat.state, 'T' | 't')).then_some(stat.utime + stat.stime)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is its id, its parent's, and its words: variables, marks and its command.
    fn ranks(processes: &[(u32, u32, &str)], pid: u32) -> Vec<(u32, u32)> {
        let process = |&(pid, parent, words): &(u32, u32, &str)| {
            let variables = words.split(' ').filter_map(|word| word.split_once('='));
            let command = words.split(' ').filter(|word| !word.contains(['=', '+']));
            let process = TorchProcess {
                pid,
                parent,
                started: pid.into(),
                command: command.map(String::from).collect(),
                environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
                is_loader_worker: words.contains("+worker"),
                is_in_group: words.contains("+group"),
                ..TorchProcess::default()
            };
            (pid, process)
        };
        let parents = processes.iter().map(|it| (it.0, it.1)).collect();
        let host = Host { processes: processes.iter().map(process).collect(), parents };
        host.job_of(pid).unwrap().ranks.iter().map(|(&rank, it)| (rank, it.pid)).collect()
    }

    #[test]
    fn any_process_of_torchruns_leads_to_its_ranks_and_to_no_other_jobs() {
        let processes = [
            (10, 5, "python /bin/torchrun a.py"),
            (11, 10, "python a.py +group RANK=2 LOCAL_RANK=0 MASTER_ADDR=a MASTER_PORT=1"),
            (12, 10, "python a.py +group RANK=3 LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=1"),
            (13, 11, "python a.py +worker RANK=2 LOCAL_RANK=0 MASTER_ADDR=a MASTER_PORT=1"),
            (20, 6, "python a.py +group RANK=0 LOCAL_RANK=0 MASTER_ADDR=a MASTER_PORT=2"),
        ];
        for pid in [5, 10, 11, 12, 13] {
            assert_eq!(ranks(&processes, pid), [(2, 11), (3, 12)], "{pid}");
        }
    }

    #[test]
    fn ranks_are_found_under_spawn_lightning_and_srun() {
        let child = "python -c spawn_main --multiprocessing-fork +group";
        let spawn = [(10, 1, "python a.py"), (11, 10, child), (12, 10, child)];
        let second = "python a.py +group LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=1";
        let lightning = [(10, 1, "python a.py +group"), (12, 10, second)];
        let srun = [
            (10, 1, "python a.py +group SLURM_PROCID=1 SLURM_JOB_ID=7 SLURM_STEP_ID=0"),
            (12, 2, "python a.py +group SLURM_PROCID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=0"),
        ];
        let child = format!("{child} SLURM_PROCID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=0");
        let spawn_in_slurm = [(10, 1, "python a.py"), (11, 10, &child), (12, 10, &child)];
        for pid in [10, 12] {
            assert_eq!(ranks(&spawn_in_slurm, pid), [(0, 11), (1, 12)]);
            assert_eq!(ranks(&spawn, pid), [(0, 11), (1, 12)]);
            assert_eq!(ranks(&lightning, pid), [(0, 10), (1, 12)]);
            assert_eq!(ranks(&srun, pid), [(0, 12), (1, 10)]);
        }
    }

    #[test]
    fn jobs_that_a_notebook_has_started_stay_apart() {
        let processes =
            [(10, 1, "python kernel"), (11, 10, "python a.py"), (12, 10, "python b.py")];
        for pid in [10, 11, 12] {
            assert_eq!(ranks(&processes, pid), [(0, pid)]);
        }
    }
}
