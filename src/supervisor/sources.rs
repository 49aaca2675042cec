//! The connected ranks, and the commands that they have yet to answer.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::clients::Requester;
use super::launcher::RunKind;
use super::link::PeerId;
use crate::error::Failure;
use crate::protocol::{Command, Hello, Outcome, RankCommand, TraceSpan, VERSION};

const MOST_RANKS: u32 = 65_536;
const MOST_OPEN_ORDERS: usize = 256;
/// Some of a job's ranks may run on other hosts, so commands wait only this long for the rest.
const JOB_GATHERING: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Sources {
    is_job: bool,
    pub ranks: HashMap<PeerId, u32>,
    connected: BTreeMap<u32, ConnectedRank>,
    /// The number of ranks, or 0 before the first hello.
    pub world: u32,
    last_hello: Option<Instant>,
    /// Whether every rank has connected. It stays set when ranks disconnect.
    gathered: bool,
    pub with_inventory: BTreeSet<u32>,
    /// The open requests, oldest first. Sent requests come before unsent ones.
    open: VecDeque<Request>,
    next_id: u64,
}

struct ConnectedRank {
    orders: Sender<RankCommand>,
    verbs: Vec<String>,
}

pub struct Request {
    pub requester: Option<Requester>,
    /// Where a trace goes, and its spans so far.
    pub trace: Option<(PathBuf, BTreeMap<u32, Vec<TraceSpan>>)>,
    order: RankCommand,
    /// The ranks that have yet to answer, or `None` until the request has been sent.
    awaited: Option<BTreeSet<u32>>,
    outcomes: BTreeMap<u32, Outcome>,
}

impl Request {
    /// The lowest rank's failure if there is one, else the lowest rank's answer.
    pub fn outcome(&self) -> Outcome {
        let mut outcomes = self.outcomes.values();
        let chosen = outcomes.clone().find(|outcome| outcome.is_err()).or(outcomes.next());
        chosen.cloned().unwrap_or_else(|| Err(Failure::run("no rank is connected any more")))
    }
}

impl Sources {
    pub fn new(kind: RunKind) -> Self {
        Self { is_job: kind == RunKind::Job, next_id: 1, ..Self::default() }
    }

    /// The error says why the source was turned away.
    pub fn admit(
        &mut self,
        peer: PeerId,
        hello: &Hello,
        orders: Sender<RankCommand>,
    ) -> Result<(), String> {
        let Hello { version, rank, world, .. } = *hello;
        if version != VERSION {
            return Err(format!("it speaks version {version} of the protocol, not {VERSION}"));
        } else if rank >= world || world > MOST_RANKS {
            return Err(format!("it claims to be rank {rank} of {world} (at most {MOST_RANKS})"));
        } else if self.connected.contains_key(&rank) {
            return Err(format!("another process is rank {rank} already"));
        }
        self.ranks.insert(peer, rank);
        self.connected.insert(rank, ConnectedRank { orders, verbs: hello.verbs.clone() });
        (self.world, self.last_hello) = (world, Some(Instant::now()));
        Ok(())
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<u32> {
        let rank = self.ranks.remove(&peer)?;
        self.connected.remove(&rank);
        for request in &mut self.open {
            if request.awaited.as_mut().is_some_and(|awaited| awaited.remove(&rank)) {
                let failure = Failure::run(format!("rank {rank} ended before it could answer"));
                request.outcomes.insert(rank, Err(failure));
            }
        }
        Some(rank)
    }

    pub fn inventory_known(&self) -> bool {
        self.gathered
            && !self.with_inventory.is_empty()
            && self.connected.keys().all(|rank| self.with_inventory.contains(rank))
    }

    pub fn order(
        &mut self,
        command: Command,
        requester: Option<Requester>,
        trace: Option<PathBuf>,
    ) -> Result<(), Failure> {
        if self.open.len() >= MOST_OPEN_ORDERS && command != Command::Stop {
            return Err(Failure::run(format!(
                "{MOST_OPEN_ORDERS} commands are waiting for the ranks already; see the run's findings"
            )));
        }
        self.open.push_back(Request {
            requester,
            trace: trace.map(|file| (file, BTreeMap::new())),
            order: RankCommand { id: self.next_id, command },
            awaited: None,
            outcomes: BTreeMap::new(),
        });
        self.next_id += 1;
        Ok(())
    }

    pub fn pass_on(&self, rank: u32, order: RankCommand) {
        let _ = self.connected.get(&rank).map(|source| source.orders.send(order));
    }

    pub fn answer(&mut self, rank: u32, id: u64, outcome: Outcome) {
        if let Some(request) = self.open.iter_mut().find(|request| request.order.id == id)
            && request.awaited.as_mut().is_some_and(|awaited| awaited.remove(&rank))
        {
            request.outcomes.insert(rank, outcome);
        }
    }

    /// Gives a step's spans to every trace that this rank is still taking.
    pub fn add_trace(&mut self, rank: u32, spans: &[TraceSpan]) {
        for request in &mut self.open {
            if let (Some((_, lanes)), Some(awaited)) = (&mut request.trace, &request.awaited)
                && awaited.contains(&rank)
            {
                lanes.entry(rank).or_default().extend_from_slice(spans);
            }
        }
    }

    /// Sends what can be sent, and takes out the requests that are complete.
    pub fn advance(&mut self) -> Vec<Request> {
        self.gathered |= self.last_hello.is_some_and(|at| {
            self.connected.len() >= self.world as usize
                || (self.is_job && at.elapsed() > JOB_GATHERING)
        });
        if !self.gathered || self.open.is_empty() {
            return Vec::new();
        }
        for request in self.open.iter_mut().filter(|request| request.awaited.is_none()) {
            let (awaited, verb) =
                (request.awaited.insert(BTreeSet::new()), request.order.command.verb());
            let lacks =
                |source: &&ConnectedRank| !source.verbs.iter().any(|offered| offered == verb);
            if let Some(source) = self.connected.values().find(lacks) {
                let is_zero_3 = !self.is_job && matches!(verb, "unshard" | "reshard");
                let why =
                    if is_zero_3 { ", which needs ZeRO-3 and two replicas or more" } else { "" };
                let verbs = source.verbs.join(", ");
                let refusal = format!("this run does not offer `{verb}`{why}; it offers: {verbs}");
                request.outcomes.insert(0, Err(Failure::run(refusal)));
                continue;
            }
            for (rank, source) in &self.connected {
                let _ = source.orders.send(request.order.clone());
                awaited.insert(*rank);
            }
        }
        let complete = |request: &Request| request.awaited.as_ref().is_some_and(BTreeSet::is_empty);
        let (done, open): (VecDeque<_>, _) = self.open.drain(..).partition(complete);
        self.open = open;
        done.into()
    }

    /// Takes out the clients that are still owed a reply when the run ends.
    pub fn abandon(&mut self) -> Vec<Requester> {
        self.open.drain(..).filter_map(|request| request.requester).collect()
    }
}
