//! What each key does to the screen. The keys that reach the run are in `commands`.

use crossterm::event::KeyEvent;

use super::form::turn;
use super::{App, Controls, Dialog, Effect, Field, Form, HookSort, Motion, Scroll, Sort, View};
use crate::ui::keys::{self, Action};

impl App {
    pub fn press(&mut self, key: KeyEvent) {
        self.notices.dismiss();
        if let Some(action) = keys::action(self, key) {
            return self.act(action);
        }
        if let Some(form) = self.form() {
            form.edit(key);
        }
        if let Some(Dialog::Filter(form)) = &self.dialog {
            self.set_filter(form.value("/").to_owned());
        }
    }

    pub(super) fn act(&mut self, action: Action) {
        match action {
            Action::Move(motion) => self.go(motion),
            Action::Sideways(forward) => self.sideways(forward),
            Action::Deeper(deeper) if self.shows(Controls::Timeline) => {
                self.zoom.scale(if deeper { 0.5 } else { 2.0 });
            }
            Action::Deeper(deeper) => self.outline.deepen(deeper),
            Action::Fold => self.outline.toggle(),
            Action::Show(index) => self.show(&self.views[index]),
            Action::NextView(forward) => {
                let offered: Vec<_> = self.views.iter().filter(|view| self.offers(view)).collect();
                let place = offered.iter().position(|view| view.key == self.view.key);
                self.show(offered[turn(place.unwrap_or_default(), offered.len(), forward)]);
            }
            Action::Open => {
                if let Some(module) = self.module_index() {
                    self.outline.reveal(module);
                    (self.detail, self.scroll) = (true, Scroll::default());
                }
            }
            Action::Back => self.back(),
            Action::Filter => {
                let form = Form::new(vec![("/", Field::text(self.filter()))]);
                self.dialog = Some(Dialog::Filter(form));
            }
            Action::Sort => self.sort(),
            Action::Reverse if self.view.controls == Controls::Hooks => {
                self.inventory.adjust(|inventory| inventory.reversed ^= true);
            }
            Action::Reverse => self.outline.adjust(|outline| outline.reversed ^= true),
            Action::SelfFigures => self.outline.adjust(|outline| outline.own ^= true),
            Action::Baseline => self.outline.toggle_baseline(),
            Action::WholeRun => self.whole_run ^= true,
            Action::FreezeView => {
                self.frozen ^= true;
                self.catch_up();
            }
            Action::Seek(motion) => {
                self.replay.playing = false;
                let frame = self.replay.seek(motion);
                self.seek(frame);
            }
            Action::Play => {
                let frame = self.replay.toggle();
                self.seek(frame);
            }
            Action::Help => self.dialog = Some(Dialog::Help(Scroll::default())),
            Action::Focus(forward) => self.form().into_iter().for_each(|f| f.move_focus(forward)),
            Action::Quit if self.is_running() => self.dialog = Some(Dialog::Quit),
            Action::Quit | Action::Leave => self.effects.push(Effect::Exit(self.leaving())),
            Action::Run(run_action) => self.command(run_action),
        }
    }

    fn form(&mut self) -> Option<&mut Form> {
        match self.dialog.as_mut()? {
            Dialog::Filter(form) | Dialog::Attach(form) => Some(form),
            Dialog::Generate => Some(&mut self.sampler.form),
            Dialog::Help(_) | Dialog::Quit => None,
        }
    }

    fn go(&mut self, motion: Motion) {
        match (&self.dialog, self.view.controls) {
            (Some(Dialog::Help(scroll)), _) => scroll.go(motion),
            (Some(_), _) => self.sampler.scroll.go(motion),
            _ if self.detail => self.scroll.go(motion),
            (_, Controls::Modules | Controls::Memory) => self.outline.cursor.go(motion),
            (_, Controls::Hooks) => self.inventory.cursor.go(motion),
            (_, Controls::Log) => {
                self.scroll.go(motion);
                let held = self.held_log.take().unwrap_or_else(|| self.snapshot.clone());
                self.held_log = (!self.scroll.is_at_end()).then_some(held);
            }
            _ if (self.view.rows)(&self.snapshot).is_empty() => self.scroll.go(motion),
            _ => self.cursors.entry(self.view.key).or_default().go(motion),
        }
    }

    fn sideways(&mut self, forward: bool) {
        if self.detail {
            self.outline.cursor.go(if forward { Motion::Forward } else { Motion::Back });
        } else if self.view.controls == Controls::Timeline {
            self.zoom.pan(if forward { 0.25 } else { -0.25 });
        } else if forward {
            self.outline.expand();
        } else {
            self.outline.close();
        }
    }

    fn show(&mut self, view: &'static View) {
        if self.offers(view) {
            (self.view, self.detail) = (view, false);
            (self.scroll, self.held_log) = (Scroll::default(), None);
        }
    }

    fn back(&mut self) {
        match self.dialog.take() {
            Some(Dialog::Filter(_)) => self.set_filter(String::new()),
            Some(_) => {}
            None if self.detail => self.show(self.view),
            None if !self.filter().is_empty() => self.set_filter(String::new()),
            None => self.show(&self.views[0]),
        }
    }

    fn set_filter(&mut self, filter: String) {
        match self.view.controls {
            Controls::Hooks => self.inventory.adjust(|inventory| inventory.filter = filter),
            Controls::Log => (self.log_filter, self.held_log) = (filter, None),
            _ => self.outline.set_filter(&filter),
        }
    }

    /// Changes the sort order, and shows a ranking from its top, which is what the user wants.
    fn sort(&mut self) {
        if self.view.controls == Controls::Hooks {
            let orders = [HookSort::Firing, HookSort::Cost, HookSort::Calls, HookSort::Kind];
            self.inventory.adjust(|inventory| inventory.sort = next(&orders, inventory.sort));
            return self.inventory.cursor.go(Motion::First);
        }
        let mut orders = match self.view.controls {
            Controls::Memory => vec![Sort::Model, Sort::Activations, Sort::Peak, Sort::Params],
            _ => vec![Sort::Model, Sort::Time, Sort::Flops, Sort::Rate, Sort::Params],
        };
        if self.outline.baseline.is_some() && self.view.controls == Controls::Modules {
            orders.insert(1, Sort::Change);
        }
        self.outline.adjust(|outline| outline.sort = next(&orders, outline.sort));
        if self.outline.is_flat() {
            self.outline.cursor.go(Motion::First);
        }
    }
}

fn next<T: Copy + PartialEq>(ring: &[T], present: T) -> T {
    let place = ring.iter().position(|&item| item == present).unwrap_or_default();
    ring[turn(place, ring.len(), true)]
}
