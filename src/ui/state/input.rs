//! What the terminal's input does to the screen. The keys are in `actions`.

use ratatui::layout::Position;

use super::{App, Controls, Effect, Motion};
use crate::ui::keyboard::{Input, Mouse};
use crate::ui::keys::Action;

const ROWS_OF_A_NOTCH: usize = 3;

impl App {
    pub fn take(&mut self, input: Input) {
        match input {
            Input::Key(key) => self.press(key),
            Input::Mouse(mouse) => self.point(mouse),
            Input::Interrupt => self.interrupt(),
            Input::HungUp => self.effects.push(Effect::Exit(self.leaving())),
            Input::Resized => {}
        }
    }

    fn point(&mut self, mouse: Mouse) {
        match mouse {
            Mouse::Wheel { down } => {
                let motion = if down { Motion::Forward } else { Motion::Back };
                (0..ROWS_OF_A_NOTCH).for_each(|_| self.act(Action::Move(motion)));
            }
            Mouse::Click(at) if self.dialog.is_none() => self.click(at),
            Mouse::Click(_) => {}
        }
    }

    /// A click shows a tab or selects a row, and one on the selected row opens its module.
    fn click(&mut self, at: Position) {
        let key = self.tabs.borrow().iter().find(|(area, _)| area.contains(at)).map(|tab| tab.1);
        if let Some(index) = self.views.iter().position(|view| Some(view.key) == key) {
            return self.act(Action::Show(index));
        }
        let cursor = match self.view.controls {
            _ if self.detail => return,
            Controls::Modules | Controls::Memory => &mut self.outline.cursor,
            Controls::Hooks => &mut self.inventory.cursor,
            _ => self.cursors.entry(self.view.key).or_default(),
        };
        if cursor.click(at) {
            self.act(Action::Open);
        }
    }
}
