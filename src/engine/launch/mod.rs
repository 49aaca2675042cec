//! Starts the engine's ranks as processes, and sees that none outlives the run.

pub mod multi_host;
mod process;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, bounded};
pub use process::run_if_rank;
use signal_hook::consts::SIGINT;

use self::multi_host::leader::Leader;
use self::multi_host::{JobInfo, RankEnvironment};
use self::process::RankProcess;
use super::job::{Job, LocalRank, Rendezvous};
use super::train::{self, Launch, Prepared};
use crate::config::Parallel;
use crate::diagnose;
use crate::engine::data::OnEvent;
use crate::engine::parallel::device::device_line;
use crate::error::{Failure, RunResult};
use crate::profile::Profile;
use crate::protocol::{Event, RunInfo, State};
use crate::supervisor::launcher::{Launcher, RunContext, Stop};

type Preparing = Receiver<Result<Prepared, Failure>>;

pub struct Ranks {
    job: Job,
    default_name: String,
    context: Option<RunContext>,
    preparing: Option<Preparing>,
    processes: Vec<RankProcess>,
    /// Some rank has got past loading, and so may have something to save.
    loaded: bool,
    /// Set in a job on several hosts, where this process starts only rank 0, and the leader's relay
    /// reports on the other ranks.
    environment: Option<RankEnvironment>,
    leader: Option<Leader>,
    job_info: Option<JobInfo>,
    interrupted: bool,
    is_failed_on_finding: bool,
    /// The run's result, set when the run must end without waiting for the ranks.
    cut_short: Option<RunResult>,
}

impl Ranks {
    pub fn new(job: Job, default_name: String, environment: Option<RankEnvironment>) -> Self {
        Self {
            loaded: false,
            job,
            default_name,
            context: None,
            preparing: None,
            processes: Vec::new(),
            environment,
            leader: None,
            job_info: None,
            interrupted: false,
            is_failed_on_finding: false,
            cut_short: None,
        }
    }

    fn spawn_when_prepared(&mut self) -> Result<(), Failure> {
        for joined in self.leader.iter().flat_map(|leader| leader.events.try_iter()) {
            self.job_info = Some(joined?);
        }
        let (Some(context), Some(preparing)) = (&self.context, &self.preparing) else {
            return Ok(());
        };
        let (count, file) = (self.job.config.ranks(), context.private.join("rendezvous"));
        let on_one_host = |index| {
            (LocalRank { index, count, core_sharers: count }, Rendezvous::File(file.clone()))
        };
        let placements = match (&self.environment, &self.job_info) {
            (None, _) => (0..count).map(on_one_host).collect(),
            (Some(_), None) => return Ok(()),
            (Some(environment), Some(job_info)) => vec![environment.placement(job_info)],
        };
        let Some(prepared) = preparing.try_recv().ok().transpose()? else { return Ok(()) };
        self.preparing = None;
        for (rank, (local, rendezvous)) in (0..).zip(placements) {
            let (socket, job, prepared) =
                (context.socket.clone(), self.job.clone(), prepared.clone());
            let launch = Launch { socket, rank, local, rendezvous, job, prepared };
            let (process, output) = RankProcess::spawn(&launch)?;
            context.link.capture(Some(rank), output, train::out_of_memory);
            self.processes.push(process);
        }
        Ok(())
    }

    fn ending(&mut self, profile: &Profile) -> Option<RunResult> {
        if let Some(ending) = self.cut_short.take() {
            return Some(ending);
        }
        if let Err(failure) = self.spawn_when_prepared() {
            return Some(Err(failure));
        }
        let link = &self.context.as_ref()?.link;
        self.processes.retain_mut(|process| {
            process.exit().map(|exit| link.event(Some(process.rank), Event::Exited(exit))).is_none()
        });
        diagnose::ending(profile, self.job.config.ranks(), &self.job.config.memory_remedy())
    }
}

impl Launcher for Ranks {
    fn info(&self) -> RunInfo {
        let config = &self.job.config;
        let Parallel { pipeline, data, zero, .. } = config.parallel;
        let source = config.model.source.as_deref();
        RunInfo {
            name: Some(self.default_name.clone()),
            model: source.and_then(|source| source.rsplit('/').next()).map(Into::into),
            precision: Some(config.train.precision.to_string()),
            total_steps: config.known_steps(),
            stages: Some(pipeline),
            replicas: Some(data),
            micro_batches: Some(config.micro_batches()),
            sharding: (zero > 0).then(|| format!("ZeRO-{zero}")),
            config: Some(config.resolved()),
            origins: Some(config.origins.clone()),
            ..RunInfo::default()
        }
    }

    fn start(&mut self, context: RunContext) -> Result<(), Failure> {
        self.job.headless = context.headless;
        self.job.run_dir = context.dir.clone();
        context.link.event(None, Event::Log(device_line(&self.job)?));
        for note in &self.job.config.notes {
            context.link.event(None, Event::Log(note.clone()));
        }
        let (events, done) = (context.link.clone(), context.link.clone());
        let on_event = Arc::new(move |event| events.event(None, event));
        self.preparing = Some(prepare(self.job.clone(), on_event, move || done.wake()));
        let lead = |environment| Leader::start(environment, &self.job, context.link.clone());
        self.leader = self.environment.clone().map(lead);
        self.context = Some(context);
        Ok(())
    }

    fn signals(&self) -> Vec<i32> {
        process::stop_signals()
    }

    fn stop(&mut self, why: Stop) -> bool {
        if let Some(context) = &self.context {
            process::announce_stop(&context.socket);
        }
        if why == Stop::Abort || (self.interrupted && why == Stop::Signal(SIGINT)) {
            self.cut_short = Some(Err(Failure::run("interrupted: the run ended without saving")));
        } else if !self.loaded {
            self.cut_short = Some(Ok(()));
        }
        self.is_failed_on_finding |= why == Stop::Finding;
        self.interrupted |= why == Stop::Signal(SIGINT);
        self.cut_short.is_some()
    }

    fn observe(&mut self, _rank: u32, event: &Event) {
        self.loaded |= matches!(event, Event::Status(status) if status.state != State::Loading);
    }

    fn poll(&mut self, profile: &Profile) -> Option<RunResult> {
        let ending = self.ending(profile)?;
        if let Some(leader) = &self.leader {
            let failure = Err(Failure::run("--fail-on ended the job; rank 0 says why"));
            leader.end(if self.is_failed_on_finding { &failure } else { &ending });
        }
        // Kill all ranks before reaping any, so that no rank has time to report a lost peer.
        self.processes.iter_mut().for_each(RankProcess::kill);
        self.processes.clear();
        Some(ending)
    }
}

/// Prepares the run on a thread, so that it stays responsive during a long download.
fn prepare(job: Job, on_event: OnEvent, on_done: impl FnOnce() + Send + 'static) -> Preparing {
    let (sender, preparing) = bounded(1);
    thread::spawn(move || {
        let prepared = catch_unwind(AssertUnwindSafe(|| train::prepare(&job, on_event)));
        let problem = "preparing the model and the data failed on an internal error";
        let _ = sender.send(prepared.unwrap_or(Err(Failure::run(problem))));
        on_done();
    });
    preparing
}
