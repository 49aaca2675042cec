//! Waits for keys, updates and ticks, and draws a frame after each change.

use std::io::{BufWriter, stdout};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{at, never, select_biased, unbounded};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;

use super::keyboard::Input;
use super::state::{App, Effect, Exit, Role};
use super::terminal::{Tty, has_colour};
use super::views;
use crate::client::feed::{Feed, Update};
use crate::profile::Snapshot;
use crate::protocol::{Answer, Outcome};
use crate::store::write_snapshot;

/// The pace of a replay, and the unit in which messages age.
const TICK: Duration = Duration::from_millis(250);

/// Takes over the terminal until the user leaves, and restores it on every way out.
pub fn run(feed: Feed, role: Role) -> anyhow::Result<Exit> {
    let tty = Tty::take()?;
    let backend = CrosstermBackend::new(BufWriter::with_capacity(1 << 16, stdout()));
    // `Terminal`'s destructor prints, and panics if the terminal is gone. `Tty` cleans up instead.
    let mut terminal = ManuallyDrop::new(Terminal::new(backend)?);
    let colour = has_colour();
    let mut app = App::new(feed.origin, role, views::VIEWS);
    let (mut updates, requests) = (feed.updates, feed.requests);
    let (wrote, written) = unbounded();
    let (mut changed, mut next_tick) = (true, None);

    // The scope lets a snapshot that is being written finish before the screen closes.
    thread::scope(|scope| {
        loop {
            for effect in app.take_effects() {
                match effect {
                    Effect::Send(request) => _ = requests.send(request),
                    Effect::Write { ticket, snapshot, file } => {
                        let wrote = wrote.clone();
                        scope.spawn(move || {
                            _ = wrote
                                .send(Update::Reply { ticket, outcome: save(&snapshot, &file) });
                        });
                    }
                    Effect::Exit(exit) => return Ok(exit),
                }
            }
            anyhow::ensure!(tty.is_ours(), "the screen was closed by the error above");
            if changed && tty.inputs.is_empty() {
                changed = false;
                let drawn = terminal.draw(|frame| {
                    app.resize(views::tree_rows(frame.area()));
                    views::draw(&app, frame.buffer_mut(), colour);
                });
                if drawn.is_err() {
                    return Ok(app.leaving());
                }
            }
            next_tick = app.awaits_tick().then(|| next_tick.unwrap_or(Instant::now() + TICK));
            select_biased! {
                recv(tty.inputs) -> input => app.take(input.unwrap_or(Input::HungUp)),
                recv(written) -> reply => reply.into_iter().for_each(|reply| app.receive(reply)),
                recv(updates) -> update => match update {
                    // A slow terminal gets the newest frame, not every frame.
                    Ok(first) => std::iter::once(first)
                        .chain(updates.try_iter().take(updates.len()))
                        .for_each(|update| app.receive(update)),
                    Err(_) => {
                        updates = never();
                        app.receive(Update::Closed);
                    }
                },
                recv(next_tick.map_or(never(), at)) -> _ => {
                    next_tick = None;
                    if !app.tick() {
                        continue;
                    }
                }
            }
            changed = true;
        }
    })
}

fn save(snapshot: &Snapshot, file: &Path) -> Outcome {
    write_snapshot(file, snapshot)?;
    let here = std::env::current_dir().unwrap_or_default();
    Ok(Answer::new(format!("wrote {}", file.strip_prefix(here).unwrap_or(file).display())))
}
