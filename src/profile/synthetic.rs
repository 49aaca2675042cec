//! A made-up job for tests: four blocks `h.N`, each with an `mlp`, spread over the stages.

use super::Profile;
use crate::protocol::*;

pub const MS: u64 = 1_000_000;
pub const BUSY: &str = "busy";
pub const SILENT: &str = "silent";
const BLOCKS: u32 = 4;

pub struct Job {
    pub profile: Profile,
    pub records: Vec<Record>,
    pub at_ns: u64,
    pub step: u64,
    pub loss: f64,
    pub modules: Vec<ModuleInfo>,
    stages: u32,
    replicas: u32,
}

impl Job {
    /// A job with `flops` and `time` on every module. Rank = replica × stages + stage.
    pub fn new(stages: u32, replicas: u32) -> Self {
        Self::of(Source::Engine, stages, replicas)
    }

    pub fn of(source: Source, stages: u32, replicas: u32) -> Self {
        let mut job = Self {
            profile: Profile::default(),
            records: Vec::new(),
            at_ns: 1_700_000_000_000 * MS,
            step: 0,
            loss: 3.0,
            modules: tree(stages),
            stages,
            replicas,
        };
        job.tell(Event::Run(RunInfo {
            model: Some("blocks".into()),
            stages: Some(stages),
            replicas: Some(replicas),
            micro_batches: Some(8),
            ..RunInfo::default()
        }));
        for rank in job.ranks() {
            let hello = Hello {
                version: VERSION,
                source,
                rank,
                world: stages * replicas,
                coords: RankCoords {
                    pipeline: rank % stages,
                    data: rank / stages,
                    ..RankCoords::default()
                },
                pid: 100 + rank,
                host: "node".into(),
                clock_ns: job.at_ns,
                kinds: Vec::new(),
                verbs: Vec::new(),
                versions: [("dstop".into(), "0".into())].into(),
            };
            job.send(rank, Event::Hello(hello));
            job.send(rank, Event::Modules(job.modules.clone()));
            job.send(rank, Event::Status(Status { state: State::Training, ..Status::default() }));
        }
        job.attach(&["flops", "time"]);
        job
    }

    /// A compiled Python job of two tensor-parallel ranks, with every figure that such a job has.
    pub fn compiled() -> Self {
        let mut job = Self::of(Source::Python, 1, 2);
        job.tell(Event::Run(RunInfo { replicas: Some(1), tensor: Some(2), ..RunInfo::default() }));
        job.send(1, Event::Coords(RankCoords { tensor: 1, ..RankCoords::default() }));
        job.attach(&["flops", "time", "kernels"]);
        job.train(12, |_, sample| {
            sample.modules[..4].iter_mut().for_each(|row| row.lower_bound = true);
            [0, 1, 2, 3, 4].into_iter().for_each(|row| sample.modules[row].estimated = true);
            sample.modules[3].expert_tokens = vec![400, 100, 0, 300, 150, 50];
            sample.phases.insert(Phase::AllToAll, 4 * MS);
            let collective = |operation: &str, calls, bytes| CollectiveTraffic {
                operation: operation.into(),
                group: "mesh_tp".into(),
                ranks: 2,
                calls,
                bytes,
                wait_ns: calls * MS / 4,
            };
            sample.collectives = vec![
                collective("reduce_scatter", 8, 3 << 20),
                collective("all_to_all", 16, 1 << 20),
            ];
        });
        let events = serde_json::from_str::<Vec<Event>>(include_str!("synthetic.json")).unwrap();
        events.into_iter().for_each(|event| job.send(0, event));
        job
    }

    pub fn ranks(&self) -> std::ops::Range<u32> {
        0..self.stages * self.replicas
    }

    pub fn send(&mut self, rank: u32, event: Event) {
        self.apply(Record { at_ns: self.at_ns, rank: Some(rank), event });
    }

    /// Sends an event as the supervisor.
    pub fn tell(&mut self, event: Event) {
        self.apply(Record { at_ns: self.at_ns, rank: None, event });
    }

    fn apply(&mut self, record: Record) {
        self.profile.apply(&record);
        self.records.push(record);
    }

    /// Replaces every inventory with these kinds on every module.
    pub fn attach(&mut self, kinds: &[&str]) {
        for rank in self.ranks() {
            let hooks = self.own_modules(rank).flat_map(|(_, module)| {
                kinds.iter().map(|kind| hook(kind, &module.path, Owner::User))
            });
            let hooks = hooks.collect();
            self.send(rank, Event::Hooks(hooks));
        }
    }

    /// Lets time pass in the step under way, with heartbeats and ticks. Each rank is `BUSY`,
    /// `SILENT` or waits in the operation named.
    pub fn wait(&mut self, seconds: u32, doing: &[&str]) {
        for _ in 0..seconds * 5 {
            self.at_ns += 200 * MS;
            for (rank, &doing) in (0..).zip(doing).filter(|(_, doing)| **doing != SILENT) {
                let (module, waiting) = (Some("h.1".into()), (doing != BUSY).then(|| doing.into()));
                self.send(rank, Event::Activity(Activity { step: self.step + 1, module, waiting }));
            }
            self.tell(Event::Tick);
        }
    }

    pub fn trained(mut self, steps: u64) -> Profile {
        self.train(steps, |_, _| {});
        self.profile
    }

    /// `change` may alter the sample of each rank.
    pub fn train(&mut self, steps: u64, mut change: impl FnMut(u32, &mut Sample)) {
        for _ in 0..steps {
            (self.step, self.at_ns) = (self.step + 1, self.at_ns + 100 * MS);
            for rank in self.ranks() {
                let mut sample = self.sample(rank, self.step);
                change(rank, &mut sample);
                self.report(rank, sample);
            }
        }
    }

    /// Like `train`, but only every fourth step is sampled.
    pub fn train_sampling_sparsely(
        &mut self,
        steps: u64,
        mut change: impl FnMut(u32, &mut Sample),
    ) {
        for _ in 0..steps {
            (self.step, self.at_ns) = (self.step + 1, self.at_ns + 100 * MS);
            for rank in self.ranks() {
                let mut sample = self.sample(rank, self.step);
                change(rank, &mut sample);
                let mut report = self.report_of(sample);
                report.sample.take_if(|sample| sample.step % 4 != 0);
                self.send(rank, Event::Report(report.into()));
            }
        }
    }

    pub fn report(&mut self, rank: u32, sample: Sample) {
        self.send(rank, Event::Report(self.report_of(sample).into()));
    }

    /// The step takes as long as its phases.
    fn report_of(&self, mut sample: Sample) -> Report {
        sample.time_ns = sample.phases.values().sum();
        let step = Step {
            step: sample.step,
            loss: Some(Real(self.loss)),
            time_ns: sample.time_ns,
            tokens: Some(1000),
            phases: sample.phases.clone(),
            ..Step::default()
        };
        Report { steps: vec![step], sample: Some(sample), dropped: 0 }
    }

    /// A block does 1 MFLOP in 5 ms forward and twice that backward. Every group is filled in,
    /// whatever the inventory says.
    pub fn sample(&self, rank: u32, step: u64) -> Sample {
        let own_blocks = u64::from(BLOCKS / self.stages);
        let passes = |forward| Some(Passes { forward, backward: 2 * forward, recompute: 0 });
        let row = |(index, module): (u32, &ModuleInfo)| {
            let blocks = if module.path.contains('.') { 1 } else { own_blocks };
            ModuleSample {
                module: index,
                calls: Some(8),
                flops: passes(blocks * 1_000_000),
                time_ns: passes(
                    blocks * if module.path.ends_with("mlp") { 4 * MS } else { 5 * MS },
                ),
                memory: Some(Memory { activations: blocks * 1000, peak: Some(blocks * 1500) }),
                ..ModuleSample::default()
            }
        };
        let modules: Vec<_> = self.own_modules(rank).map(row).collect();
        let cost = HookCost { calls: 8 * step, cost_ns: 1000 * step, step_cost_ns: 1000 };
        let forward = own_blocks * 5 * MS;
        Sample {
            step,
            start_ns: self.at_ns,
            phases: [(Phase::Forward, forward), (Phase::Backward, 2 * forward), (Phase::Other, MS)]
                .into(),
            spans: vec![Span {
                phase: Phase::Forward,
                micro_batch: None,
                start_ns: 0,
                time_ns: forward,
            }],
            hooks: vec![Some(cost); 4 * modules.len()],
            modules,
            ..Sample::default()
        }
    }

    fn own_modules(&self, rank: u32) -> impl Iterator<Item = (u32, &ModuleInfo)> {
        let stage = rank % self.stages;
        (0..).zip(&self.modules).filter(move |(_, module)| module.stages.contains(&stage))
    }
}

pub fn hook(kind: &str, module: &str, owner: Owner) -> HookInfo {
    HookInfo { kind: kind.into(), module: module.into(), owner, function: None, source: None }
}

pub fn module(path: &str, params: u64, stages: Vec<u32>) -> ModuleInfo {
    let (path, type_name) = (path.into(), "Block".into());
    ModuleInfo { path, type_name, params, trainable: params, stages, ..ModuleInfo::default() }
}

fn tree(stages: u32) -> Vec<ModuleInfo> {
    let above = ["", "h"].map(|path| module(path, 4000, (0..stages).collect()));
    let blocks = (0..BLOCKS).flat_map(|block| {
        let stage = block * stages / BLOCKS;
        ["", ".mlp"].map(|inner| module(&format!("h.{block}{inner}"), 1000, vec![stage]))
    });
    above.into_iter().chain(blocks).collect()
}
