//! This process's place in a job, from the variables that torchrun or Slurm sets.

use std::io;
use std::net::{IpAddr, TcpListener};
use std::str::FromStr;
use std::time::Duration;

use super::JobInfo;
use crate::config::Config;
use crate::engine::ffi::c10d::Store;
use crate::engine::job::{LocalRank, Rendezvous};
use crate::error::Failure;
use crate::host::network::address_of_job;

/// How long the processes of a job wait for each other at the start.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub struct RankEnvironment {
    pub rank: u32,
    pub world: u32,
    pub local_rank: u32,
    /// The number of ranks on this host. Slurm does not give it, so ranks are counted by host name.
    pub local_ranks: Option<u32>,
    host: String,
    port: u16,
    /// Whether torchrun's agent already serves the store on `port`.
    agent_store: bool,
}

impl RankEnvironment {
    pub fn from_environment() -> Result<Self, Failure> {
        Self::read(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, Failure> {
        let environment = Self {
            rank: required(&variable, &["RANK", "SLURM_PROCID"])?,
            world: required(&variable, &["WORLD_SIZE", "SLURM_NTASKS"])?,
            local_rank: required(&variable, &["LOCAL_RANK", "SLURM_LOCALID"])?,
            local_ranks: optional(&variable, &["LOCAL_WORLD_SIZE"])?,
            host: required(&variable, &["MASTER_ADDR"])?,
            port: required(&variable, &["MASTER_PORT"])?,
            agent_store: variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True"),
        };
        let Self { rank, world, local_rank, .. } = environment;
        if rank >= world || local_rank >= environment.local_ranks.unwrap_or(world) {
            return Err(Failure::usage(format!(
                "RANK={rank} and LOCAL_RANK={local_rank} do not fit a job of {world} ranks; both \
                 count from 0"
            )));
        }
        Ok(environment)
    }

    pub fn check(&self, config: &Config) -> Result<(), Failure> {
        let (data, stages, world) = (config.parallel.data, config.parallel.pipeline, self.world);
        if config.ranks() == world {
            return Ok(());
        }
        let remedy = match world % stages {
            0 => format!("set parallel.data = {}", world / stages),
            _ => format!("start a multiple of {stages} ranks"),
        };
        let problem = format!(
            "{data} replicas × {stages} stages make {} ranks, but the job has {world}; {remedy}",
            config.ranks()
        );
        Err(config.error("parallel.data", problem))
    }

    pub fn store(&self) -> Result<Store, Failure> {
        let (host, port, serve) = (&self.host, self.port, self.rank == 0 && !self.agent_store);
        // By itself, c10d would listen on every interface.
        let open = || -> anyhow::Result<Store> {
            let listener = serve.then(|| TcpListener::bind((&host[..], port)));
            Store::tcp(host, port, listener.transpose()?, JOIN_TIMEOUT)
        };
        open().map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().next().unwrap_or_default();
            Failure::run(if serve {
                format!("cannot listen on {host}:{port}; choose another MASTER_PORT ({cause})")
            } else {
                format!("cannot reach {host}:{port}; check MASTER_ADDR and MASTER_PORT ({cause})")
            })
        })
    }

    /// The address at which the other hosts reach this one.
    pub fn address(&self) -> io::Result<IpAddr> {
        address_of_job(&self.host, self.port)
    }

    /// This rank's place on its host, and where it meets the other ranks.
    pub fn placement(&self, job_info: &JobInfo) -> (LocalRank, Rendezvous) {
        let JobInfo { neighbours, core_sharers, attempt, .. } = job_info.clone();
        let (index, count) = (self.local_rank, self.local_ranks.unwrap_or(neighbours));
        let rendezvous = Rendezvous::Tcp { host: self.host.clone(), port: self.port, attempt };
        (LocalRank { index, count, core_sharers }, rendezvous)
    }
}

fn optional<T: FromStr>(
    variable: impl Fn(&str) -> Option<String>,
    names: &[&str],
) -> Result<Option<T>, Failure> {
    let found = names.iter().find_map(|name| Some((name, variable(name)?)));
    let parse = |(name, value): (_, String)| {
        let refusal = format!("{name}={value} is not a whole number in range");
        value.trim().parse().map_err(|_| Failure::usage(refusal))
    };
    found.map(parse).transpose()
}

fn required<T: FromStr>(
    variable: impl Fn(&str) -> Option<String>,
    names: &[&str],
) -> Result<T, Failure> {
    optional(variable, names)?.ok_or_else(|| {
        Failure::usage(format!(
            "{} is not set; start `dstop rank` with `torchrun --no-python`, or with `srun` after \
             exporting MASTER_ADDR and MASTER_PORT. On one host, use `dstop train.toml`",
            names[0]
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<RankEnvironment, Failure> {
        RankEnvironment::read(|name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    const SLURM: &str = "SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_LOCALID=1 MASTER_ADDR=a MASTER_PORT=9";

    #[test]
    fn torchruns_variables_come_before_slurms() {
        let environment = read(SLURM).unwrap();
        assert_eq!((environment.rank, environment.world, environment.local_rank), (3, 4, 1));
        let environment = read(&format!("{SLURM} RANK=9 WORLD_SIZE=16 LOCAL_RANK=7")).unwrap();
        assert_eq!((environment.rank, environment.world, environment.local_rank), (9, 16, 7));
    }

    #[test]
    fn a_missing_or_wrong_variable_is_named() {
        for (variables, named) in [
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0".into(), "MASTER_ADDR is not set"),
            (format!("MASTER_PORT=70000 {SLURM}"), "MASTER_PORT=70000"),
            (format!("RANK=4 {SLURM}"), "RANK=4"),
        ] {
            let failure = read(&variables).unwrap_err();
            assert!(failure.code == 2 && failure.message.contains(named), "{failure}");
        }
    }
}
