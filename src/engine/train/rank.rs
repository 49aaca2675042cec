//! The life of a rank process, from its hello to its exit.

use std::collections::BTreeMap;
use std::process::ExitCode;

use super::reporter::Reporter;
use super::{Launch, Trainer, out_of_memory};
use crate::engine::checkpoint::folders;
use crate::engine::ffi::{LIBTORCH_VERSION, exit_now, panics};
use crate::engine::parallel::comm::{PeerLost, RankCoords};
use crate::engine::probes::hooks::Kind;
use crate::error::Failure;
use crate::host::unix_ns;
use crate::protocol::{self, Cause, Event, Hello, Source};

/// Runs a rank to its end. The process exits early if the supervisor's socket closes.
pub fn run_rank(launch: Launch) -> ExitCode {
    let reporter = match Reporter::connect(&launch.socket) {
        Ok(reporter) => reporter,
        Err(error) => {
            eprintln!("rank {}: {error:#}", launch.rank);
            return ExitCode::FAILURE;
        }
    };
    reporter.send(Event::Hello(hello(&launch)));
    let code = match panics::caught(|| train(&launch, &reporter)) {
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

fn train(launch: &Launch, reporter: &Reporter) -> anyhow::Result<()> {
    let _claim = (launch.rank == 0).then(|| folders::claim(&launch.job.config)).transpose()?;
    Trainer::start(launch, reporter)?.run()
}

fn hello(launch: &Launch) -> Hello {
    let config = &launch.job.config;
    let coords = RankCoords::new(launch.rank, config);
    let mut verbs = vec![
        "attach",
        "detach",
        "pause",
        "step",
        "resume",
        "freeze",
        "unfreeze",
        "checkpoint",
        "export",
        "trace",
        "stop",
    ];
    if config.parallel.zero == 3 && coords.replicas > 1 {
        verbs.extend(["unshard", "reshard"]);
    }
    if launch.prepared.inputs.is_some() {
        verbs.push("generate");
    }
    Hello {
        version: protocol::VERSION,
        source: Source::Engine,
        rank: launch.rank,
        world: config.ranks(),
        coords: protocol::RankCoords {
            pipeline: coords.stage,
            data: coords.replica,
            ..Default::default()
        },
        pid: std::process::id(),
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        clock_ns: unix_ns(),
        kinds: Kind::USER.map(|kind| kind.name().into()).into(),
        verbs: verbs.into_iter().map(String::from).collect(),
        versions: BTreeMap::from([("libtorch".into(), LIBTORCH_VERSION.into())]),
    }
}
