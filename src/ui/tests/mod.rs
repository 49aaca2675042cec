//! The screen without a terminal: snapshots go in, keys are pressed, and text comes out.

mod added_view;
mod benchmark;
mod commands;
mod compiled;
mod diagnosis;
mod fixture;
mod manual;
mod navigation;
mod properties;
mod run_details;
mod screens;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use unicode_width::UnicodeWidthStr;

use super::keyboard::Decoder;
use super::state::{App, Effect, Role};
use super::views;
use crate::client::feed::{Origin, Update};
use crate::profile::Snapshot;
use crate::protocol::{Answer, ClientRequest, Command};

const ESC: &str = "\x1b";

struct Screen {
    app: App,
    area: Rect,
}

impl Screen {
    /// Of a live run, at 80×24.
    fn new(snapshot: Snapshot) -> Self {
        Self::of(Origin::Live, snapshot, 80, 24)
    }

    fn of(origin: Origin, snapshot: Snapshot, width: u16, height: u16) -> Self {
        let app = App::new(origin, Role::Owner, views::VIEWS);
        let mut screen = Self { app, area: Rect::new(0, 0, width, height) };
        screen.show(snapshot);
        screen
    }

    fn show(&mut self, snapshot: Snapshot) -> &mut Self {
        self.app.receive(Update::Snapshot(snapshot.into()));
        self.draw(true);
        self
    }

    /// Takes the bytes that a terminal would send, and draws after each key as the event loop does.
    fn press(&mut self, keys: &str) -> &mut Self {
        for key in Decoder::default().keys(keys.as_bytes()) {
            self.app.take(key);
            self.draw(true);
        }
        self
    }

    fn select(&mut self, path: &str) -> &mut Self {
        self.app.outline.reveal(self.app.outline.tree.find(path).unwrap());
        self
    }

    fn draw(&mut self, colour: bool) -> Buffer {
        let mut buffer = Buffer::empty(self.area);
        self.app.resize(views::tree_rows(self.area));
        views::draw(&self.app, &mut buffer, colour);
        buffer
    }

    fn text(&mut self) -> String {
        let buffer = self.draw(true);
        let line = |y| {
            let (mut text, mut x) = (String::new(), 0);
            while x < buffer.area.width {
                text += buffer[(x, y)].symbol();
                x += buffer[(x, y)].symbol().width().max(1) as u16;
            }
            text.trim_end().to_owned()
        };
        (0..buffer.area.height).map(line).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    fn line_with(&mut self, wanted: &str) -> String {
        let text = self.text();
        let line = text.lines().find(|line| line.contains(wanted));
        line.unwrap_or_else(|| panic!("`{wanted}` is not in\n{text}")).to_owned()
    }

    #[track_caller]
    fn lacks(&mut self, unwanted: &str) {
        let text = self.text();
        assert!(!text.contains(unwanted), "`{unwanted}` is in\n{text}");
    }

    fn selected(&self) -> &str {
        &self.app.module().unwrap().info.path
    }

    /// The commands sent since the last call, which must be all that was asked for.
    fn commands(&mut self) -> Vec<Command> {
        let command = |effect| match effect {
            Effect::Send(ClientRequest::Command { command, .. }) => command,
            other => panic!("not a command: {other:?}"),
        };
        self.app.take_effects().into_iter().map(command).collect()
    }

    /// Tickets count from 0.
    fn answer(&mut self, ticket: u64, text: &str) -> &mut Self {
        self.app.receive(Update::Reply { ticket, outcome: Ok(Answer::new(text)) });
        self
    }
}
