//! Commands, applied between steps and at the same step on every rank.
//!
//! All ranks get the same commands in the same sequence, but not at the same time. So each step
//! ends by agreeing on how many rank 0 has seen, and every rank takes exactly that many.

use anyhow::Result;

use super::Trainer;
use crate::engine::checkpoint::export::Target;
use crate::engine::ffi::memory;
use crate::engine::probes::hooks::Kind;
use crate::error::Failure;
use crate::protocol::{Answer, Command, Event, Outcome, RankCommand, State};
use crate::units;

#[derive(Default)]
pub struct CommandQueue {
    pub handled: u64,
    /// How many commands must have been handled before the next step.
    pub due: u64,
    pub paused: bool,
    pub stopping: bool,
    /// The id of a `step` command, which is answered after the next step.
    stepping: Option<u64>,
    /// Each `trace` under way, with the steps that it still wants.
    traces: Vec<(u64, u32)>,
}

impl CommandQueue {
    pub fn any_due(&self) -> bool {
        self.handled < self.due || self.stepping.is_some()
    }

    pub fn is_tracing(&self) -> bool {
        !self.traces.is_empty()
    }
}

impl Trainer<'_> {
    /// Applies the commands that are due, and returns when the next step may begin.
    pub(super) fn apply_commands(&mut self) -> Result<()> {
        self.commands.traces.iter_mut().for_each(|trace| trace.1 -= 1);
        let finished: Vec<_> = self.commands.traces.extract_if(.., |trace| trace.1 == 0).collect();
        if !finished.is_empty() || self.commands.any_due() || self.commands.paused {
            self.catch_up()?;
        }
        for (id, _) in finished {
            self.reply(id, Ok(Answer::new("traced")));
        }
        if !self.commands.any_due() && !self.commands.paused {
            return Ok(());
        }
        let stepped = self.commands.stepping.take();
        self.send_status(self.state());
        if let Some(id) = stepped {
            self.reply(id, Ok(Answer::new(format!("took step {}", self.counters.step))));
        }
        while (self.commands.any_due() || self.commands.paused)
            && self.commands.stepping.is_none()
            && !self.commands.stopping
        {
            let RankCommand { id, command } = self.reporter.commands.recv()?;
            self.commands.handled += 1;
            let outcome = self.apply(id, command)?;
            self.send_status(self.state());
            outcome.into_iter().for_each(|outcome| self.reply(id, outcome));
        }
        self.probes.recorder().restart_clock();
        Ok(())
    }

    /// Answers the `step` and `trace` commands that are still waiting when the run ends.
    pub(super) fn answer_pending_commands(&mut self) {
        let traces = std::mem::take(&mut self.commands.traces).into_iter().map(|trace| trace.0);
        for id in self.commands.stepping.take().into_iter().chain(traces) {
            self.reply(
                id,
                Ok(Answer::new(format!("the run ended at step {}", self.counters.step))),
            );
        }
    }

    pub(super) fn pause(&mut self) {
        self.commands.paused = true;
        for (id, _) in std::mem::take(&mut self.commands.traces) {
            let problem = "the run was paused during the trace; `resume`, then trace again";
            self.reply(id, Err(Failure::run(problem)));
        }
    }

    fn state(&self) -> State {
        if self.commands.paused && self.commands.stepping.is_none() {
            State::Paused
        } else {
            State::Training
        }
    }

    fn reply(&self, id: u64, outcome: Outcome) {
        self.reporter.send(Event::Reply { id, outcome });
    }

    /// Applies one command. Returns `None` if the answer comes later; the outer error ends the run.
    fn apply(&mut self, id: u64, command: Command) -> Result<Option<Outcome>> {
        let step = self.counters.step;
        let said = |text: String| Ok(Answer::new(text));
        Ok(Some(match command {
            Command::Attach { kind, pattern } => self.attach(&kind, &pattern, true)?,
            Command::Detach { kind, pattern } => self.attach(&kind, &pattern, false)?,
            Command::Pause => {
                self.pause();
                said(format!("paused after step {step}"))
            }
            Command::Step => {
                self.pause();
                self.commands.stepping = Some(id);
                self.sampling.plan_next(true, false);
                return Ok(None);
            }
            Command::Resume => {
                self.commands.paused = false;
                said(format!("training from step {}", step + 1))
            }
            Command::Unshard => self.unshard(self.sampling.working_bytes)?,
            Command::Reshard => self.reshard()?,
            Command::Generate(request) => self.generate(&request)?,
            Command::Freeze { pattern } => self.set_trainable(&pattern, false)?,
            Command::Unfreeze { pattern } => self.set_trainable(&pattern, true)?,
            Command::Checkpoint => self.save_by_request()?,
            Command::Export { dir, overwrite } => {
                self.export(&Target { dir: &dir, overwrite, own_run: None })?.map(Answer::new)
            }
            Command::Trace { .. } if self.commands.paused => {
                Err(Failure::run("a paused run has no steps to trace; `resume` it first"))
            }
            Command::Trace { steps } => {
                self.commands.traces.push((id, steps.max(1)));
                return Ok(None);
            }
            Command::Stop => {
                (self.commands.stopping, self.commands.paused) = (true, false);
                said(format!("stopping after step {step}"))
            }
        }))
    }

    fn attach(&mut self, kind: &str, pattern: &str, attached: bool) -> Result<Outcome> {
        let kinds = if kind == "all" {
            Ok(Kind::USER.to_vec())
        } else {
            Kind::for_user(kind).map(|kind| vec![kind])
        };
        let (kinds, nodes) = match kinds
            .and_then(|kinds| Ok((kinds, self.partition.tree.select_modules(pattern)?)))
        {
            Ok(found) => found,
            Err(failure) => return Ok(Err(failure)),
        };
        kinds.into_iter().for_each(|kind| self.set_user_hooks(kind, &nodes, attached));
        self.hooks_changed()?;
        let modules = if let [only] = nodes[..] {
            self.name(only)
        } else {
            format!("{} modules", nodes.len())
        };
        Ok(Ok(Answer::new(if attached {
            format!("attached {kind} to {modules}")
        } else {
            format!("detached {kind} from {modules}")
        })))
    }

    fn name(&self, node: usize) -> String {
        if node == 0 { "the root".into() } else { self.partition.path(node).into() }
    }

    /// Attaches or detaches hooks on those of `nodes` that this rank's stage runs.
    pub(super) fn set_user_hooks(&self, kind: Kind, nodes: &[usize], attached: bool) {
        for &node in nodes
            .iter()
            .filter(|&&node| self.partition.node_stages[node].contains(&self.coords.stage))
        {
            self.probes.recorder().hooks.set(node, kind, attached);
        }
    }

    fn set_trainable(&mut self, pattern: &str, trainable: bool) -> Result<Outcome> {
        let ids = match self.partition.tree.select_parameters(pattern) {
            Ok(ids) => ids,
            Err(failure) => return Ok(Err(failure)),
        };
        let plan = self.zero.plan.with_trainable(&ids, trainable);
        let (before, after) = (self.zero.plan.trainable_elements(), plan.trainable_elements());
        if after == 0 {
            return Ok(Err(Failure::usage(format!(
                "`{pattern}` would freeze every parameter; leave one to train, or `pause` the run"
            ))));
        }
        self.zero.replace_plan(plan);
        self.follow_plan()?;
        self.hooks_changed()?;
        let (verb, changed) =
            (if trainable { "unfroze" } else { "froze" }, units::count(before.abs_diff(after)));
        Ok(Ok(Answer::new(format!(
            "{verb} {changed} parameters; {} are trainable",
            units::count(after)
        ))))
    }

    /// Gathers the whole weights, unless that would leave some rank less than `spare` bytes free.
    pub(super) fn unshard(&mut self, spare: u64) -> Result<Outcome> {
        if self.zero.sharded {
            memory::release_unused();
            let needs =
                self.groups.world.exchange((self.zero.unsharding_bytes() + spare) as f64)?;
            let free = self
                .groups
                .world
                .exchange(self.hardware.free_memory()?.unwrap_or(u64::MAX) as f64)?;
            if let Some(rank) = (0..needs.len()).find(|&rank| needs[rank] > free[rank]) {
                return Ok(Err(Failure::run(format!(
                    "rank {rank} would need {} to work with its whole weights and has {} free, so nothing \
                     was changed; `generate --sharded` works without them",
                    units::bytes(needs[rank] as u64),
                    units::bytes(free[rank] as u64)
                ))));
            }
            self.zero.unshard()?;
            self.hooks_changed()?;
        }
        Ok(Ok(Answer::new("the weights are whole, and ZeRO-3's gather and release hooks are off")))
    }

    pub(super) fn reshard(&mut self) -> Result<Outcome> {
        if self.zero.level < 3 {
            return Ok(Err(Failure::run(
                "this run does not shard its weights; that takes parallel.zero = 3 and 2 or more replicas",
            )));
        }
        self.zero.reshard()?;
        memory::release_unused();
        self.hooks_changed()?;
        Ok(Ok(Answer::new("the weights are sharded, and ZeRO-3's hooks are on")))
    }
}
