//! Starts the engine's ranks as processes, and sees that none outlives the run.

mod describe;
mod exit_analysis;
pub mod multi_host;
mod process;
mod signals;

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crossbeam_channel::{Receiver, TryRecvError, bounded};
pub use process::run_if_rank;
use signal_hook::consts::SIGINT;

use self::exit_analysis::Fates;
use self::multi_host::leader::{Leader, News};
use self::multi_host::{Place, Welcome};
use self::process::RankProcess;
use super::job::{Job, Rendezvous};
use super::train::{Launch, Prepared};
use crate::engine::data::OnEvent;
use crate::engine::job::LocalRank;
use crate::engine::parallel::device::announcement;
use crate::engine::train;
use crate::error::{Ending, Failure};
use crate::protocol::{Event, RunInfo};
use crate::supervisor::launcher::{Launcher, Site, Stop};

type Preparing = Receiver<Result<Prepared, Failure>>;

pub struct Ranks {
    job: Job,
    default_name: String,
    site: Option<Site>,
    preparing: Option<Preparing>,
    processes: Vec<RankProcess>,
    fates: Fates,
    hosts: Option<Hosts>,
    interrupted: bool,
    /// Set when the run is to end without asking the ranks.
    cut_short: Option<Ending>,
}

/// In a job on several hosts this process starts rank 0 alone, and hears of the others.
struct Hosts {
    place: Place,
    leader: Option<Leader>,
    welcome: Option<Welcome>,
}

impl Ranks {
    pub fn new(job: Job, default_name: &str) -> Self {
        Self {
            fates: Fates::new(job.config.ranks(), job.config.memory_remedy()),
            job,
            default_name: default_name.into(),
            site: None,
            preparing: None,
            processes: Vec::new(),
            hosts: None,
            interrupted: false,
            cut_short: None,
        }
    }

    /// Makes this rank 0 of a job whose other ranks are started by somebody else.
    pub fn leading(self, place: Place) -> Self {
        Self { hosts: Some(Hosts { place, leader: None, welcome: None }), ..self }
    }

    fn hear_other_hosts(&mut self) -> Result<(), Failure> {
        let Some(Hosts { leader: Some(leader), welcome, .. }) = &mut self.hosts else {
            return Ok(());
        };
        for news in leader.news.try_iter() {
            match news {
                News::Joined(joined) => *welcome = Some(joined),
                News::Exited(rank, exit) => self.fates.exited(rank, exit),
                News::Broken(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    fn spawn_when_prepared(&mut self) -> Result<(), Failure> {
        let (Some(site), Some(preparing)) = (&self.site, &self.preparing) else { return Ok(()) };
        let ranks = self.job.config.ranks();
        let (local, local_ranks, core_sharers, rendezvous) = match &self.hosts {
            None => (0..ranks, ranks, ranks, Rendezvous::File(site.private.join("rendezvous"))),
            Some(Hosts { welcome: None, .. }) => return Ok(()),
            Some(Hosts { place, welcome: Some(welcome), .. }) => (
                place.local_rank..place.local_rank + 1,
                place.local_ranks.unwrap_or(welcome.neighbours),
                welcome.core_sharers,
                place.rendezvous(welcome),
            ),
        };
        let Some(prepared) = finished(preparing).transpose()? else { return Ok(()) };
        self.preparing = None;
        for (rank, local_rank) in (0..).zip(local) {
            let (process, output) = RankProcess::spawn(&Launch {
                socket: site.socket.clone(),
                rank,
                local: LocalRank { index: local_rank, count: local_ranks, core_sharers },
                rendezvous: rendezvous.clone(),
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
        if let Err(failure) = self.hear_other_hosts().and_then(|()| self.spawn_when_prepared()) {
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
        self.job.run_dir = site.dir.clone();
        site.link.event(None, Event::Log(announcement(&self.job)?));
        for note in &self.job.config.notes {
            site.link.event(None, Event::Log(note.clone()));
        }
        let (events, done) = (site.link.clone(), site.link.clone());
        let on_event = Arc::new(move |event| events.event(None, event));
        self.preparing = Some(prepare(self.job.clone(), on_event, move || done.wake()));
        if let Some(hosts) = &mut self.hosts {
            hosts.leader = Some(Leader::start(hosts.place.clone(), &self.job, site.link.clone()));
        }
        self.site = Some(site);
        Ok(())
    }

    fn signals(&self) -> &'static [i32] {
        signals::stopping()
    }

    fn stop(&mut self, why: Stop) -> bool {
        if let Some(site) = &self.site {
            process::announce_stop(&site.socket);
        }
        if why == Stop::Abort || (self.interrupted && why == Stop::Signal(SIGINT)) {
            self.cut_short = Some(Err(Failure::run("interrupted: the run ended without saving")));
        } else if !self.fates.loaded() {
            self.cut_short = Some(Ok(()));
        }
        self.interrupted |= why == Stop::Signal(SIGINT);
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
        if let Some(Hosts { leader: Some(leader), .. }) = &self.hosts {
            leader.end(&ending);
        }
        // All at once, so that none has time to complain of losing another.
        self.processes.iter_mut().for_each(RankProcess::kill);
        self.processes.clear();
        Some(ending)
    }
}

/// On a thread, since a download may take an hour and the run must answer meanwhile.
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
