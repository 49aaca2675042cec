//! Keys that reach the run or the disk.

use std::path::PathBuf;

use super::{App, Dialog, Effect, Exit, Field, Form, Role};
use crate::client::feed::Origin;
use crate::pattern;
use crate::protocol::{ClientRequest, Command, Owner, State, TRACE_STEPS};
use crate::ui::figures::module_name;
use crate::ui::keys::RunAction;

const DEFAULT_KINDS: [&str; 2] = ["flops", "time"];

impl App {
    /// Handles Ctrl-C, SIGINT or SIGTERM.
    pub fn interrupt(&mut self) {
        if self.role == Role::Visitor || !self.is_running() {
            self.effects.push(Effect::Exit(self.leaving()));
        } else if self.stopping.is_some() {
            self.effects.push(Effect::Exit(Exit::Abort));
        } else {
            self.stop();
        }
    }

    /// Whether the selected module has a hook of this kind, so that its key would detach.
    pub fn is_hooked(&self, kind: &str) -> bool {
        self.module_index().is_some_and(|module| self.digest.placement.has(module, kind))
    }

    pub(super) fn command(&mut self, run_action: RunAction) {
        let pattern = pattern::subtree(self.module().map_or("", |module| &module.info.path));
        match run_action {
            RunAction::Attach => {
                let kinds: Vec<_> =
                    DEFAULT_KINDS.into_iter().filter(|k| self.attaches(k)).collect();
                self.set_hooks(true, &kinds, &pattern);
            }
            RunAction::Detach => self.set_hooks(false, &["all"], &pattern),
            RunAction::Probe(kind) => self.set_hooks(!self.is_hooked(kind), &[kind], &pattern),
            RunAction::ToggleHook => self.toggle_hook(),
            RunAction::Choose => {
                self.dialog = Some(Dialog::Attach(Form::new(vec![
                    ("kind", Field::choice(&self.latest.kinds, 0)),
                    ("pattern", Field::text(&pattern)),
                    ("action", Field::choice(&["attach", "detach"], 0)),
                ])));
            }
            RunAction::Generate => {
                let config = self.latest.config.as_ref();
                let trains_on_chats = config.is_some_and(|it| it["data"]["format"] == "chat");
                self.sampler.prepare(self.takes("unshard"), trains_on_chats);
                self.dialog = Some(Dialog::Generate);
            }
            RunAction::Submit => self.submit(),
            RunAction::Freeze if self.has_frozen_parameters() => {
                self.send(format!("unfreeze {pattern}"), vec![Command::Unfreeze { pattern }]);
            }
            RunAction::Freeze => {
                self.send(format!("freeze {pattern}"), vec![Command::Freeze { pattern }]);
            }
            RunAction::Pause if self.latest.state == State::Paused => {
                self.send_verb(Command::Resume)
            }
            RunAction::Pause => self.send_verb(Command::Pause),
            RunAction::Step => self.send_verb(Command::Step),
            RunAction::Shard if self.latest.unsharded => self.send_verb(Command::Reshard),
            RunAction::Shard => self.send_verb(Command::Unshard),
            RunAction::Checkpoint => self.send_verb(Command::Checkpoint),
            RunAction::Trace => {
                let ticket = self.notices.open("trace the next steps".into(), 1, false)[0];
                let file = self.file(format!("trace-{}.json", self.latest.step));
                let request = ClientRequest::Trace { ticket, file, steps: TRACE_STEPS };
                self.effects.push(Effect::Send(request));
            }
            RunAction::Write => {
                let name = format!("snapshot-{}.json", self.snapshot.step);
                let ticket = self.notices.open(format!("write {name}"), 1, true)[0];
                let (snapshot, file) = (self.snapshot.clone(), self.file(name));
                self.effects.push(Effect::Write { ticket, snapshot, file });
            }
            RunAction::Stop => self.stop(),
            RunAction::Interrupt => self.interrupt(),
        }
    }

    /// A recording names a folder on whatever machine made it, so its files go in the current one.
    fn file(&self, name: String) -> PathBuf {
        let folder = self.latest.run.dir.as_deref().filter(|_| self.origin == Origin::Live);
        PathBuf::from(folder.unwrap_or_default()).join(name)
    }

    fn stop(&mut self) {
        self.dialog = None;
        if !self.is_running() {
            return self.effects.push(Effect::Exit(Exit::Ended));
        }
        let label = match self.role {
            Role::Owner => "stop (Ctrl-C ends the run at once)",
            Role::Visitor => "stop",
        };
        self.stopping = self.send(label.into(), vec![Command::Stop]).pop();
    }

    fn submit(&mut self) {
        match self.dialog.take() {
            Some(Dialog::Filter(_)) => {}
            _ if !self.is_running() => self.notices.say(Err("the run has ended".into())),
            Some(Dialog::Attach(form)) => {
                let attach = form.value("action") == "attach";
                self.set_hooks(attach, &[form.value("kind")], form.value("pattern").trim());
            }
            dialog => {
                let command = Command::Generate(self.sampler.request());
                let ticket = self.send("generate".into(), vec![command])[0];
                self.sampler.expect(ticket, self.latest.step);
                self.dialog = dialog;
            }
        }
    }

    /// The engine's own hooks go to the run too, which refuses and says why.
    fn toggle_hook(&mut self) {
        let Some(info) = self.inventory.selected().map(|hook| hook.info.clone()) else { return };
        let on = self.inventory.is_on(self.inventory.cursor.at());
        match info.owner {
            Owner::Foreign => {
                let reason = "this hook belongs to the job, and dstop never removes those";
                return self.notices.say(Err(reason.into()));
            }
            Owner::User if on => self.inventory.keep_selected(),
            _ => {}
        }
        self.set_hooks(!on, &[&info.kind], &info.module);
    }

    fn set_hooks(&mut self, attach: bool, kinds: &[&str], pattern: &str) {
        let command = |kind: &&str| match (kind.to_string(), pattern.to_owned()) {
            (kind, pattern) if attach => Command::Attach { kind, pattern },
            (kind, pattern) => Command::Detach { kind, pattern },
        };
        let commands: Vec<_> = kinds.iter().map(command).collect();
        if let Some(verb) = commands.first().map(Command::verb) {
            self.send(format!("{verb} {} {}", kinds.join(", "), module_name(pattern)), commands);
        }
    }

    fn send_verb(&mut self, command: Command) {
        self.send(command.verb().into(), vec![command]);
    }

    fn send(&mut self, label: String, commands: Vec<Command>) -> Vec<u64> {
        let tickets = self.notices.open(label, commands.len(), false);
        for (&ticket, command) in tickets.iter().zip(commands) {
            self.effects.push(Effect::Send(ClientRequest::Command { ticket, command }));
        }
        tickets
    }
}
