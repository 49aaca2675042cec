//! Starts the engine's ranks as processes, and sees that none outlives the run.

mod describe;
mod fates;
mod process;

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crossbeam_channel::{Receiver, TryRecvError, bounded};
pub use process::run_if_rank;
use signal_hook::consts::SIGINT;

use self::fates::Fates;
use self::process::RankProcess;
use super::launcher::{Ending, Launcher, Site, Stop};
use crate::engine::{self, Job, Launch, Prepared, Rendezvous};
use crate::failure::Failure;
use crate::protocol::{Event, RunInfo};

type Preparing = Receiver<Result<Prepared, Failure>>;

pub struct Ranks {
    job: Job,
    default_name: String,
    site: Option<Site>,
    preparing: Option<Preparing>,
    processes: Vec<RankProcess>,
    fates: Fates,
    signalled: bool,
    /// Set when the run is to end without asking the ranks.
    cut_short: Option<Ending>,
}

impl Ranks {
    pub fn new(job: Job, default_name: &str) -> Self {
        Self {
            fates: Fates::new(job.config.ranks(), describe::memory_remedy(&job.config)),
            job,
            default_name: default_name.into(),
            site: None,
            preparing: None,
            processes: Vec::new(),
            signalled: false,
            cut_short: None,
        }
    }

    fn spawn_when_prepared(&mut self) -> Result<(), Failure> {
        let (Some(site), Some(preparing)) = (&self.site, &self.preparing) else { return Ok(()) };
        let Some(prepared) = finished(preparing).transpose()? else { return Ok(()) };
        self.preparing = None;
        let ranks = self.job.config.ranks();
        for rank in 0..ranks {
            let (process, output) = RankProcess::spawn(&Launch {
                socket: site.socket.clone(),
                rank,
                local_rank: rank,
                local_ranks: ranks,
                rendezvous: Rendezvous::File(site.private.join("rendezvous")),
                job: self.job.clone(),
                prepared: prepared.clone(),
            })?;
            site.link.capture(Some(rank), output);
            self.processes.push(process);
        }
        Ok(())
    }

    fn ending(&mut self) -> Option<Ending> {
        if let Some(ending) = self.cut_short.take() {
            return Some(ending);
        }
        if let Err(failure) = self.spawn_when_prepared() {
            return Some(Err(failure));
        }
        for process in &mut self.processes {
            if let Some(exit) = process.exit() {
                self.fates.exited(process.rank, exit);
            }
        }
        self.fates.verdict(Instant::now())
    }
}

impl Launcher for Ranks {
    fn info(&self) -> RunInfo {
        describe::run_info(&self.job.config, &self.default_name)
    }

    fn start(&mut self, site: Site) -> Result<(), Failure> {
        self.job.headless = site.headless;
        for note in &self.job.config.notes {
            site.link.event(None, Event::Log(note.clone()));
        }
        let (progress, done) = (site.link.clone(), site.link.clone());
        let on_progress = Arc::new(move |step| progress.event(None, Event::Progress(step)));
        self.preparing = Some(prepare(self.job.clone(), on_progress, move || done.wake()));
        self.site = Some(site);
        Ok(())
    }

    fn stop(&mut self, why: Stop) -> bool {
        if let Some(site) = &self.site {
            process::announce_stop(&site.socket);
        }
        if why == Stop::Abort || (self.signalled && why == Stop::Signal(SIGINT)) {
            self.cut_short = Some(Err(Failure::run("interrupted: the run ended without saving")));
        } else if !self.fates.loaded() {
            self.cut_short = Some(Ok(()));
        }
        self.signalled |= matches!(why, Stop::Signal(_));
        self.cut_short.is_some()
    }

    fn observe(&mut self, rank: u32, event: &Event) {
        self.fates.observe(rank, event);
    }

    fn disconnected(&mut self, rank: u32) {
        self.fates.disconnected(rank);
    }

    fn poll(&mut self) -> Option<Ending> {
        let ending = self.ending()?;
        // All at once, so that none has time to complain of losing another.
        self.processes.iter_mut().for_each(RankProcess::kill);
        self.processes.clear();
        Some(ending)
    }
}

/// On a thread, since a download may take an hour and the run must answer meanwhile.
fn prepare(
    job: Job,
    on_progress: engine::inputs::OnProgress,
    on_done: impl FnOnce() + Send + 'static,
) -> Preparing {
    let (sender, preparing) = bounded(1);
    thread::spawn(move || {
        let _ = sender.send(engine::prepare(&job, on_progress));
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
