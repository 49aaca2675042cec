//! A live list of this user's runs, and of the PyTorch jobs that could be joined.

use std::io::stdout;
use std::mem::ManuallyDrop;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{bounded, select};
use crossterm::event::{KeyCode, KeyModifiers};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::buffer::Buffer;
use ratatui::layout::Margin;
use ratatui::style::Color;

use super::figures::{counted, figure};
use super::keyboard::{Input, Mouse};
use super::state::{Cursor, Motion};
use super::terminal::{Tty, has_colour};
use super::theme::{ACCENT, BAD, GOOD, bold, dim, plain, strong, tint};
use super::widgets::paint::Area;
use super::widgets::table::{Column, Table};
use super::widgets::{Line, row};

const REFRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Entry {
    /// The run's name, or `None` for a job that no run watches.
    pub name: Option<String>,
    pub pid: u32,
    pub state: String,
    pub step: String,
    pub ranks: String,
    pub loss: Option<String>,
    pub step_time: Option<String>,
    pub finding: Option<String>,
    /// A run's model, or a job's command.
    pub what: String,
}

#[derive(PartialEq)]
pub enum Target {
    Run(String),
    Process(u32),
}

impl Entry {
    fn target(&self) -> Target {
        self.name.clone().map_or(Target::Process(self.pid), Target::Run)
    }
}

/// Shows what `list` gives, again and again, until the user chooses an entry or leaves.
pub fn run(list: fn() -> Vec<Entry>) -> anyhow::Result<Option<Target>> {
    let (mut entries, mut cursor, (sender, lists)) = (list(), Cursor::default(), bounded(0));
    cursor.place(None, entries.len());
    thread::spawn(move || {
        while sender.send(list()).is_ok() {
            thread::sleep(REFRESH)
        }
    });
    let tty = Tty::take()?;
    // `Terminal`'s destructor panics if the terminal is gone. `Tty` cleans up instead.
    let mut terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(stdout()))?);
    loop {
        terminal.draw(|frame| draw(&entries, &cursor, frame.buffer_mut(), has_colour()))?;
        let chosen = entries.get(cursor.at()).map(Entry::target);
        select! {
            recv(lists) -> list => {
                entries = list?;
                let same = entries.iter().position(|entry| Some(entry.target()) == chosen);
                cursor.place(same, entries.len());
            }
            recv(tty.inputs) -> input => match input? {
                Input::Key(key) => match key.code {
                    KeyCode::Enter if chosen.is_some() => return Ok(chosen),
                    KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(None),
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(None),
                    KeyCode::Up | KeyCode::Char('k') => cursor.go(Motion::Back),
                    KeyCode::Down | KeyCode::Char('j') => cursor.go(Motion::Forward),
                    _ => {}
                },
                Input::Mouse(Mouse::Click(at)) if cursor.click(at) => return Ok(chosen),
                Input::Mouse(Mouse::Wheel { down: true }) => cursor.go(Motion::Forward),
                Input::Mouse(Mouse::Wheel { down: false }) => cursor.go(Motion::Back),
                Input::Mouse(_) | Input::Resized => {}
                Input::Interrupt | Input::HungUp => return Ok(None),
            },
        }
    }
}

fn draw(entries: &[Entry], cursor: &Cursor, screen: &mut Buffer, colour: bool) {
    let mut area = Area(screen.area.inner(Margin::new(1, 0)));
    let runs = entries.iter().filter(|entry| entry.name.is_some()).count();
    let counts = format!(
        "  {} · {} to join",
        counted(runs, "live run"),
        counted(entries.len() - runs, "job")
    );
    area.stack(screen, vec![row![strong("dstop", ACCENT), plain(counts)], Line::default()]);
    let verb = match entries.get(cursor.at()) {
        Some(Entry { name: None, .. }) => " join  ",
        _ => " open  ",
    };
    let keys = [("↑↓", " choose  "), ("Enter", verb), ("q", " quit")];
    let footer =
        Vec::from_iter(keys.into_iter().flat_map(|(key, word)| [strong(key, ACCENT), dim(word)]));
    area.cut_bottom(1).paint(screen, [Line::from(footer)]);
    let state = |entry: &Entry| match (&entry.name, &entry.finding) {
        (None, _) => dim("not watched"),
        (_, Some(kind)) => strong(format!("! {}", kind.replace('_', " ")), BAD),
        _ => tint(&entry.state, GOOD),
    };
    let name = |entry: &Entry| entry.name.clone().unwrap_or(format!("pid {}", entry.pid));
    let columns = vec![
        Column::text("NAME", 11..20, |at, _| row![bold(name(&entries[at]))]),
        Column::text("STATE", 11..21, |at, _| row![state(&entries[at])]),
        Column::number("STEP", 11, |at| plain(&entries[at].step)).priority(4),
        Column::number("LOSS", 7, |at| figure(entries[at].loss.clone(), |it| it)).priority(3),
        Column::number("A STEP", 7, |at| figure(entries[at].step_time.clone(), |it| it))
            .priority(2),
        Column::number("RANKS", 5, |at| plain(&entries[at].ranks)).priority(3),
        Column::text("MODEL OR COMMAND", 16..200, |at, _| row![plain(&entries[at].what)]),
    ];
    Table::new(columns, area.width()).paint(screen, area, entries.len(), cursor);
    screen.content.iter_mut().filter(|_| !colour).for_each(|cell| cell.fg = Color::Reset);
}
