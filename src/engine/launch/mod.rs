//! Starts the engine's ranks as processes, and sees that none outlives the run.

mod describe;
pub mod multi_host;
mod process;
mod signals;

use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, TryRecvError, bounded};
pub use process::run_if_rank;
use signal_hook::consts::SIGINT;

use self::multi_host::leader::{Leader, RelayEvent};
use self::multi_host::{JobInfo, RankEnvironment};
use self::process::RankProcess;
use super::job::{Job, Rendezvous};
use super::train::{Launch, Prepared};
use crate::diagnose;
use crate::engine::data::OnEvent;
use crate::engine::job::LocalRank;
use crate::engine::parallel::device::device_line;
use crate::engine::train;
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
    hosts: Option<Hosts>,
    interrupted: bool,
    /// The run's result, set when the run must end without waiting for the ranks.
    cut_short: Option<RunResult>,
}

/// The state of a multi-host job, in which this process starts only rank 0 and a relay reports on
/// the other ranks.
struct Hosts {
    environment: RankEnvironment,
    leader: Option<Leader>,
    job_info: Option<JobInfo>,
}

impl Ranks {
    pub fn new(job: Job, default_name: &str) -> Self {
        Self {
            loaded: false,
            job,
            default_name: default_name.into(),
            context: None,
            preparing: None,
            processes: Vec::new(),
            hosts: None,
            interrupted: false,
            cut_short: None,
        }
    }

    /// Makes this process the leader (rank 0) of a job whose other ranks are started externally.
    pub fn leading(self, environment: RankEnvironment) -> Self {
        Self { hosts: Some(Hosts { environment, leader: None, job_info: None }), ..self }
    }

    fn poll_other_hosts(&mut self) -> Result<(), Failure> {
        let Some(Hosts { leader: Some(leader), job_info, .. }) = &mut self.hosts else {
            return Ok(());
        };
        for event in leader.events.try_iter() {
            match event {
                RelayEvent::Joined(joined) => *job_info = Some(joined),
                RelayEvent::Broken(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    fn spawn_when_prepared(&mut self) -> Result<(), Failure> {
        let (Some(context), Some(preparing)) = (&self.context, &self.preparing) else {
            return Ok(());
        };
        let ranks = self.job.config.ranks();
        let (local, local_ranks, core_sharers, rendezvous) = match &self.hosts {
            None => (0..ranks, ranks, ranks, Rendezvous::File(context.private.join("rendezvous"))),
            Some(Hosts { job_info: None, .. }) => return Ok(()),
            Some(Hosts { environment, job_info: Some(job_info), .. }) => (
                environment.local_rank..environment.local_rank + 1,
                environment.local_ranks.unwrap_or(job_info.neighbours),
                job_info.core_sharers,
                environment.rendezvous(job_info),
            ),
        };
        let Some(prepared) = finished(preparing).transpose()? else { return Ok(()) };
        self.preparing = None;
        for (rank, local_rank) in (0..).zip(local) {
            let (process, output) = RankProcess::spawn(&Launch {
                socket: context.socket.clone(),
                rank,
                local: LocalRank { index: local_rank, count: local_ranks, core_sharers },
                rendezvous: rendezvous.clone(),
                job: self.job.clone(),
                prepared: prepared.clone(),
            })?;
            context.link.capture(Some(rank), output, train::out_of_memory);
            self.processes.push(process);
        }
        Ok(())
    }

    fn ending(&mut self, profile: &Profile) -> Option<RunResult> {
        if let Some(ending) = self.cut_short.take() {
            return Some(ending);
        }
        if let Err(failure) = self.poll_other_hosts().and_then(|()| self.spawn_when_prepared()) {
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
        describe::run_info(&self.job.config, &self.default_name)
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
        if let Some(hosts) = &mut self.hosts {
            hosts.leader =
                Some(Leader::start(hosts.environment.clone(), &self.job, context.link.clone()));
        }
        self.context = Some(context);
        Ok(())
    }

    fn signals(&self) -> &'static [i32] {
        signals::stopping()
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
        self.interrupted |= why == Stop::Signal(SIGINT);
        self.cut_short.is_some()
    }

    fn observe(&mut self, _rank: u32, event: &Event) {
        self.loaded |= matches!(event, Event::Status(status) if status.state != State::Loading);
    }

    fn poll(&mut self, profile: &Profile) -> Option<RunResult> {
        let ending = self.ending(profile)?;
        if let Some(Hosts { leader: Some(leader), .. }) = &self.hosts {
            leader.end(&ending);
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
        let _ = sender.send(train::prepare(&job, on_event));
        on_done();
    });
    preparing
}

fn finished(preparing: &Preparing) -> Option<Result<Prepared, Failure>> {
    match preparing.try_recv() {
        Ok(prepared) => Some(prepared),
        Err(TryRecvError::Empty) => None,
        Err(TryRecvError::Disconnected) => {
            Some(Err(Failure::run("preparing the model and the data failed on an internal error")))
        }
    }
}
