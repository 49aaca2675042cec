//! The process groups of a rank, over libtorch's c10d.

mod group;
mod link;
mod sharing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
pub use group::{Group, PeerLost, Pending};
pub use link::{Direction, Label, Link};
pub use sharing::GpuSharing;
use tch::{Kind, Tensor};

use super::device::Hardware;
use crate::config::Config;
use crate::engine::ffi::c10d::{Backend, Store};
use crate::engine::job::Rendezvous;
use crate::host::network::address_towards;
use crate::plan::shards::ShardPlan;

/// The grid of pipeline stages and replicas, and this rank's place in it.
#[derive(Clone, Copy)]
pub struct RankGrid {
    pub stage: u32,
    pub stages: u32,
    pub replica: u32,
    pub replicas: u32,
}

impl RankGrid {
    pub fn new(rank: u32, config: &Config) -> Self {
        let (stages, replicas) = (config.parallel.pipeline, config.parallel.data);
        Self { stage: rank / replicas, stages, replica: rank % replicas, replicas }
    }

    pub fn rank(self) -> u32 {
        self.rank_at(self.stage, self.replica)
    }

    pub fn rank_at(self, stage: u32, replica: u32) -> u32 {
        stage * self.replicas + replica
    }
}

pub struct Groups {
    pub world: Group,
    /// The replicas of this stage.
    pub replicas: Group,
    /// The stages of this replica.
    pub stages: Group,
    /// A group for each set of stages that share a weight with this stage.
    pub ties: BTreeMap<Vec<u32>, Group>,
    pub previous: Option<Link>,
    pub next: Option<Link>,
}

impl Groups {
    /// Joins this rank's groups. All ranks join in the same order, which prevents deadlock.
    pub fn join(
        rendezvous: &Rendezvous,
        grid: RankGrid,
        plan: &ShardPlan,
        hardware: &mut Hardware,
    ) -> Result<Self> {
        let network = Network::open(rendezvous)?;
        let RankGrid { stage, stages, replica, replicas } = grid;
        let world = network.connect("world", grid.rank(), stages * replicas, None, None)?;
        hardware.sharing = GpuSharing::find(&world, hardware.gpu.as_deref())?;
        let hardware = &*hardware;
        let nccl = hardware.sharing.clash.is_none().then_some(hardware);
        let link = |boundary: u32| -> Result<Link> {
            let from = |sender| {
                let name = format!("link/{boundary}/{sender}/{replica}");
                network.connect(&name, stage - boundary, 2, nccl, Some(sender))
            };
            Ok(Link::new(from(0)?, from(1)?, hardware.device, stages))
        };
        let group = |name: String, rank, size, nccl| network.connect(&name, rank, size, nccl, None);
        let mut groups = Self {
            replicas: group(format!("replicas/{stage}"), replica, replicas, nccl)?,
            stages: group(format!("stages/{replica}"), stage, stages, None)?,
            previous: stage.checked_sub(1).map(link).transpose()?,
            next: (stage + 1 < stages).then(|| link(stage)).transpose()?,
            ties: BTreeMap::new(),
            world,
        };
        let ties = plan.entries.iter().map(|entry| &entry.stages).filter(|tied| tied.len() > 1);
        for tied in BTreeSet::from_iter(ties) {
            let Some(place) = tied.iter().position(|&holder| holder == stage) else { continue };
            let tie =
                group(format!("tie/{tied:?}/{replica}"), place as u32, tied.len() as u32, nccl)?;
            groups.ties.insert(tied.clone(), tie);
        }
        Ok(groups)
    }
}

struct Network {
    store: Store,
    interface: String,
    address: String,
    one_host: bool,
}

impl Network {
    fn open(rendezvous: &Rendezvous) -> Result<Self> {
        Ok(match rendezvous {
            Rendezvous::File(path) => Self {
                store: Store::file(path)?,
                interface: String::new(),
                address: "127.0.0.1".into(),
                one_host: true,
            },
            Rendezvous::Tcp { host, port, attempt } => Self {
                store: Store::tcp(host, *port, None, Duration::from_secs(1800))?.within(attempt)?,
                interface: std::env::var("GLOO_SOCKET_IFNAME").unwrap_or_default(),
                address: address_towards(host, *port)?.to_string(),
                one_host: false,
            },
        })
    }

    /// Connects a group. With a `sender`, it is a pair that carries only that rank's messages.
    fn connect(
        &self,
        name: &str,
        rank: u32,
        size: u32,
        nccl: Option<&Hardware>,
        sender: Option<usize>,
    ) -> Result<Group> {
        if size == 1 {
            return Ok(Group { rank: 0, size: 1, gloo: None, nccl: None });
        }
        let (rank, size) = (rank as usize, size as usize);
        let store = |backend| self.store.within(&format!("dstop-groups/{name}/{backend}"));
        let gloo = Backend::gloo(&store("gloo")?, rank, size, &self.interface, &self.address)
            .context("the ranks could not connect; across hosts, set GLOO_SOCKET_IFNAME to the interface that joins them")?;
        let mut group = Group { rank, size, gloo: Some(gloo), nccl: None };
        let Some(Hardware { device, gpu: Some(gpu), .. }) = nccl else { return Ok(group) };
        group.nccl = Some(gpu.nccl(&store("nccl")?, rank, size, self.one_host)?);
        // Use NCCL once now. It connects at first use and may then wait for the whole GPU, which in
        // mid-step could deadlock on a queued send that waits for the peer.
        let token = Tensor::zeros([1], (Kind::Float, *device));
        let first_use = match sender {
            None => group.all_reduce(&token),
            Some(sender) if sender == rank => group.send(&token, 1 - rank),
            Some(sender) => group.receive(&token, sender),
        };
        drop(first_use?.finish()?);
        gpu.finish()?;
        Ok(group)
    }
}
