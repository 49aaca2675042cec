//! Commands, applied between steps and at the same step on every rank.
//!
//! All ranks get the same commands in the same sequence, but not at the same time. So each step
//! ends by agreeing on how many rank 0 has seen, and every rank takes exactly that many.

use anyhow::{Result, bail};

use super::{CommandQueue, Trainer};
use crate::config::HookKind;
use crate::engine::checkpoint::export::Target;
use crate::engine::checkpoint::folders::Retention;
use crate::engine::ffi::memory;
use crate::engine::probes::parse_user_kind;
use crate::error::{Failure, recoverable};
use crate::protocol::{Answer, Command, Event, Outcome, RankCommand, State};
use crate::units;

impl CommandQueue {
    pub(super) fn any_due(&self) -> bool {
        self.handled < self.due || self.stepping.is_some()
    }

    fn state(&self) -> State {
        if self.paused && self.stepping.is_none() { State::Paused } else { State::Training }
    }
}

impl Trainer<'_> {
    /// How many commands have come, on rank 0. The others give 0, so that a sum spreads it.
    pub(super) fn commands_seen(&self) -> u64 {
        let seen = self.commands.handled + self.reporter.commands.len() as u64;
        if self.grid.rank() == 0 { seen } else { 0 }
    }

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
        self.send_status(self.commands.state());
        if let Some(id) = stepped {
            self.reply(id, Ok(Answer::new(format!("took step {}", self.counters.step))));
        }
        while (self.commands.any_due() || self.commands.paused)
            && self.commands.stepping.is_none()
            && !self.commands.stopping
        {
            let RankCommand { id, command } = self.reporter.commands.recv()?;
            self.commands.handled += 1;
            let outcome = recoverable(self.apply(id, command))?.transpose();
            self.send_status(self.commands.state());
            outcome.into_iter().for_each(|outcome| self.reply(id, outcome));
        }
        self.probes.recorder().restart_clock();
        Ok(())
    }

    /// Answers the `step` and `trace` commands that are still waiting when the run ends.
    pub(super) fn answer_pending_commands(&mut self) {
        let traces = std::mem::take(&mut self.commands.traces).into_iter().map(|trace| trace.0);
        let answer = Answer::new(format!("the run ended at step {}", self.counters.step));
        for id in self.commands.stepping.take().into_iter().chain(traces) {
            self.reply(id, Ok(answer.clone()));
        }
    }

    pub(super) fn pause(&mut self) {
        self.commands.paused = true;
        for (id, _) in std::mem::take(&mut self.commands.traces) {
            let problem = "the run was paused during the trace; `resume`, then trace again";
            self.reply(id, Err(Failure::run(problem)));
        }
    }

    fn reply(&self, id: u64, outcome: Outcome) {
        self.reporter.send(Event::Reply { id, outcome });
    }

    /// Applies one command. Returns `None` if the answer comes later; a `Failure` is a refusal,
    /// and any other error ends the run.
    fn apply(&mut self, id: u64, command: Command) -> Result<Option<Answer>> {
        let step = self.counters.step;
        let text = match command {
            Command::Attach { kind, pattern } => self.attach(&kind, &pattern, true)?,
            Command::Detach { kind, pattern } => self.attach(&kind, &pattern, false)?,
            Command::Pause => {
                self.pause();
                format!("paused after step {step}")
            }
            Command::Step => {
                self.pause();
                self.commands.stepping = Some(id);
                self.sampling.plan_next(true, false);
                return Ok(None);
            }
            Command::Resume => {
                self.commands.paused = false;
                format!("training from step {}", step + 1)
            }
            Command::Unshard => self.unshard(self.sampling.working_bytes)?,
            Command::Reshard => self.reshard()?,
            Command::Generate(request) => return self.generate(&request).map(Some),
            Command::Freeze { pattern } => self.set_trainable(&pattern, false)?,
            Command::Unfreeze { pattern } => self.set_trainable(&pattern, true)?,
            Command::Checkpoint => format!("saved {}", self.save(Retention::Pinned)??.display()),
            Command::Export { dir, overwrite, dtype } => {
                let dtype = dtype.and_then(|name| name.parse().ok());
                self.export(&Target::new(&dir, overwrite, None), dtype)??
            }
            Command::Trace { .. } if self.commands.paused => {
                bail!(Failure::run("a paused run has no steps to trace; `resume` it first"))
            }
            Command::Trace { steps } => {
                self.commands.traces.push((id, steps.max(1)));
                return Ok(None);
            }
            Command::Stop => {
                (self.commands.stopping, self.commands.paused) = (true, false);
                format!("stopping after step {step}")
            }
        };
        Ok(Some(Answer::new(text)))
    }

    fn attach(&mut self, kind: &str, pattern: &str, attached: bool) -> Result<String> {
        let kinds = if kind == "all" { HookKind::USER } else { &[parse_user_kind(kind)?] };
        let nodes = self.partition.tree.select_modules(pattern)?;
        kinds.iter().for_each(|&kind| self.set_user_hooks(kind, &nodes, attached));
        self.hooks_changed()?;
        let modules = match nodes[..] {
            [0] => "the root".into(),
            [only] => self.partition.path(only).into(),
            _ => format!("{} modules", nodes.len()),
        };
        let (verb, preposition) = if attached { ("attached", "to") } else { ("detached", "from") };
        Ok(format!("{verb} {kind} {preposition} {modules}"))
    }

    /// Attaches or detaches hooks on those of `nodes` that this rank's stage runs.
    pub(super) fn set_user_hooks(&self, kind: HookKind, nodes: &[usize], attached: bool) {
        let runs = |node: usize| self.partition.node_stages[node].contains(&self.grid.stage);
        for &node in nodes.iter().filter(|&&node| runs(node)) {
            self.probes.recorder().hooks.set(node, kind, attached);
        }
        if kind == HookKind::Kernels {
            self.probes.recorder().restart_profiling();
        }
    }

    fn set_trainable(&mut self, pattern: &str, trainable: bool) -> Result<String> {
        let mut ids = self.partition.tree.select_parameters(pattern)?;
        ids.retain(|&id| self.partition.tree.parameters[id].role.may_train());
        if ids.is_empty() {
            bail!(Failure::usage(format!(
                "`{pattern}` matches no adapter; under [lora] nothing else is trained"
            )));
        }
        let plan = self.zero.plan.with_trainable(&ids, trainable);
        let (before, after) = (self.zero.plan.trainable_elements(), plan.trainable_elements());
        if after == 0 {
            let remedy = "leave one to train, or `pause` the run";
            bail!(Failure::usage(format!("`{pattern}` would freeze every parameter; {remedy}")));
        }
        self.zero.replace_plan(plan);
        self.follow_plan()?;
        self.hooks_changed()?;
        let verb = if trainable { "unfroze" } else { "froze" };
        let [changed, after] = [before.abs_diff(after), after].map(units::count);
        Ok(format!("{verb} {changed} parameters; {after} are trainable"))
    }

    /// Gathers the whole weights, unless that would leave some rank less than `spare` bytes free.
    pub(super) fn unshard(&mut self, spare: u64) -> Result<String> {
        if self.zero.sharded {
            memory::release_unused();
            let exchange = |bytes: u64| self.groups.world.exchange(bytes as f64);
            let needs = exchange(self.zero.unsharding_bytes() + spare)?;
            let free = exchange(self.hardware.free_memory()?.unwrap_or(u64::MAX))?;
            if let Some(rank) = (0..needs.len()).find(|&rank| needs[rank] > free[rank]) {
                let [needs, free] = [needs[rank], free[rank]].map(|it| units::bytes(it as u64));
                bail!(Failure::run(format!(
                    "rank {rank} would need {needs} to work with its whole weights and has {free} \
                     free, so nothing was changed; `generate --sharded` works without them"
                )));
            }
            self.zero.unshard()?;
            self.hooks_changed()?;
        }
        Ok("the weights are whole, and ZeRO-3's gather and release hooks are off".into())
    }

    pub(super) fn reshard(&mut self) -> Result<String> {
        if self.zero.level < 3 {
            let remedy = "that takes parallel.zero = 3 and 2 or more replicas";
            bail!(Failure::run(format!("this run does not shard its weights; {remedy}")));
        }
        self.zero.reshard()?;
        memory::release_unused();
        self.hooks_changed()?;
        Ok("the weights are sharded, and ZeRO-3's hooks are on".into())
    }
}
