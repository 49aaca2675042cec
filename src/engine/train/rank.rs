//! The life of a rank process, from its hello to its exit.

use std::collections::BTreeMap;

use anyhow::Result;
use strum::VariantNames;

use super::reporter::Reporter;
use super::{Launch, Trainer, out_of_memory};
use crate::config::HookKind;
use crate::engine::checkpoint::export::Target;
use crate::engine::checkpoint::folders;
use crate::engine::ffi::panics::caught;
use crate::engine::ffi::{LIBTORCH_VERSION, exit_now};
use crate::engine::parallel::{PassFailure, PeerLost, RankGrid};
use crate::error::Failure;
use crate::host::unix_ns;
use crate::protocol::{self, Cause, Command, Event, Hello, RankCoords, Source, State};

/// Runs a rank to its end, and exits. The process exits early if the supervisor's socket closes.
pub fn run_rank(mut launch: Launch) -> Result<(), Failure> {
    launch.job.config = launch.prepared.config.clone();
    let reporter = Reporter::connect(&launch.socket)?;
    reporter.send(Event::Hello(hello(&launch)));
    let code = match caught(|| train(&launch, &reporter)) {
        Ok(()) => {
            reporter.send(Event::Done);
            0
        }
        Err(error) => {
            let peer_lost = error.is::<PeerLost>().then_some(Event::Cause(Cause::PeerLost));
            let failure = Failure::from(error);
            if let Some(cause) = peer_lost.or_else(|| out_of_memory(&failure.message)) {
                reporter.send(cause);
            }
            let code = failure.code;
            // The supervisor names the step and the module from the last heartbeat.
            reporter.send(Event::Activity(reporter.activity.read()));
            reporter.send(Event::Failed(failure));
            code
        }
    };
    reporter.close();
    exit_now(code)
}

fn train(launch: &Launch, reporter: &Reporter) -> Result<()> {
    let _claim = (launch.rank == 0).then(|| folders::claim(&launch.job.config)).transpose()?;
    Trainer::start(launch, reporter)?.run()
}

impl Trainer<'_> {
    fn run(mut self) -> Result<()> {
        let outcome = match caught(|| self.train()) {
            // With no other rank to wait for, a save is possible after any error.
            Err(error) if self.groups.world.size == 1 && !self.updating => {
                self.abort(error);
                caught(|| self.finish())
            }
            trained => trained.and_then(|()| caught(|| self.finish())),
        };
        let Some(PassFailure { error, node }) = self.failure.take() else { return outcome };
        // The supervisor locates the failure by the rank's last state and module, so restore both.
        self.send_status(State::Training);
        self.reporter.activity.set_module(node);
        Err(error)
    }

    fn train(&mut self) -> Result<()> {
        self.send_status(State::Training);
        self.probes.recorder().restart_clock();
        while self.counters.step < self.config.train.steps && !self.commands.stopping {
            self.step()?;
            self.validate_if_due()?;
            if self.aborted || self.counters.step == self.config.train.steps {
                break;
            }
            self.save_if_due()?;
            self.apply_commands()?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.catch_up()?;
        self.flush_steps(None);
        self.answer_pending_commands();
        let job = &self.launch.job;
        let mut outcomes = vec![self.save_at_end()?];
        self.log_best();
        if let Some(dir) = job.export.as_ref().filter(|_| !self.aborted) {
            let id = self.saving.run_id.clone();
            let target = Target::new(dir, job.overwrite, Some(&id));
            outcomes.push(self.export(&target, None)?.map(|line| self.send_once(Event::Log(line))));
        }
        // Two barriers: a rank that exits can fail only its peers' second one, so that error is
        // ignored.
        self.groups.world.sum(&[0.0])?;
        let _ = self.groups.world.sum(&[0.0]);
        let problems: Vec<_> =
            outcomes.into_iter().filter_map(Result::err).map(|it| it.message).collect();
        if !problems.is_empty() && self.aborted {
            // The run's error is the failure that ended it, so this one goes to the log.
            self.send_once(Event::Log(problems.join("\n")));
        }
        anyhow::ensure!(problems.is_empty() || self.aborted, problems.join("\n"));
        Ok(())
    }
}

fn hello(launch: &Launch) -> Hello {
    let config = &launch.job.config;
    let grid = RankGrid::new(launch.rank, config);
    let is_offered = |verb: &&&str| match **verb {
        "unshard" | "reshard" => config.parallel.zero == 3 && grid.replicas > 1,
        "generate" => launch.prepared.inputs.is_some(),
        _ => true,
    };
    Hello {
        version: protocol::VERSION,
        source: Source::Engine,
        rank: launch.rank,
        world: config.ranks(),
        coords: RankCoords { pipeline: grid.stage, data: grid.replica, ..RankCoords::default() },
        pid: std::process::id(),
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        clock_ns: unix_ns(),
        kinds: HookKind::user_names().into_iter().map(String::from).collect(),
        verbs: Command::VARIANTS.iter().filter(is_offered).map(ToString::to_string).collect(),
        versions: BTreeMap::from([("libtorch".into(), LIBTORCH_VERSION.into())]),
    }
}
