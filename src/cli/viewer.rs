//! The process in the terminal: it shows a run that lives elsewhere, and reports how that ended.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, bounded, never, select};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::client::connection::Client;
use crate::client::feed::{Feed, Update};
use crate::client::live::{self, Watch};
use crate::error::{Failure, RunResult};
use crate::export::plain;
use crate::host::process::receive_signals;
use crate::profile::Snapshot;
use crate::protocol::{ClientRequest, Command, State};
use crate::supervisor::launcher::RunKind;
use crate::text::{printable, say};
use crate::ui::{self, Exit, Role};

/// A `stop` whose ticket no screen uses, since its answer is the run's end.
const STOP: ClientRequest = ClientRequest::Command { ticket: u64::MAX, command: Command::Stop };

pub fn attach(name: &str) -> RunResult {
    let client = Client::connect(name)?;
    rewrite_line(&format!("waiting for `{name}`…"));
    view(client.stream, None).unwrap_or_else(|| {
        Err(Failure::run(format!("lost contact with `{name}`: it has ended, or was killed")))
    })
}

/// Shows the run, and returns its result, or `None` if the supervisor vanished. `started` is the
/// kind of run, if this command started it.
pub(super) fn view(stream: UnixStream, started: Option<RunKind>) -> Option<RunResult> {
    let (feed, watch) = live::open(stream);
    // When only attaching, signals end this process as usual until its screen opens.
    let signals = if started.is_some() { receive_signals(&[SIGINT, SIGTERM]) } else { never() };
    // Ranks may yet refuse the run while they load, and that should read like any other error.
    let after_loading = started == Some(RunKind::Ranks);
    let exit = match first_snapshot(&feed, &watch, &signals, after_loading) {
        Some(first) => show(feed, first, started.map_or(Role::Visitor, |_| Role::Owner)),
        None => {
            drop(feed);
            Ok(Exit::Ended)
        }
    };
    match exit {
        Ok(Exit::Ended) => {}
        Ok(Exit::Abort) => drop(watch.outgoing.send(ClientRequest::Abort)),
        left if watch.ended.is_empty() => {
            let name = watch.latest().run.name.clone().unwrap_or_default();
            let advice = format!(
                "{name} is still running: `dstop attach {name}` shows it, `dstop ctl {name} stop` ends it"
            );
            return Some(match left {
                Ok(_) => {
                    say(&advice);
                    Ok(())
                }
                Err(failure) => Err(Failure::run(format!("{failure}\n{advice}"))),
            });
        }
        Ok(Exit::LeftRunning) => {}
        Err(failure) => say(&failure.message),
    }
    let mut ending = await_end(&watch)?;
    // Repeat where the run saved, since the log that said so has gone with the screen.
    let last = watch.latest();
    let saved = plain::checkpoint_line(&plain::checkpoint_folders(&last));
    match (&mut ending, saved) {
        (Ok(()), saved) => {
            [plain::closing_line(&last)].into_iter().chain(saved).for_each(|line| say(&line))
        }
        (Err(failure), Some(saved)) if failure.code != 2 => {
            failure.message += &format!("\n{saved}")
        }
        (Err(_), _) => {}
    }
    Some(ending)
}

/// Waits for a snapshot. `None` if the run ends or is stopped before there is anything to show.
fn first_snapshot(
    feed: &Feed,
    watch: &Watch,
    signals: &Receiver<i32>,
    after_loading: bool,
) -> Option<Arc<Snapshot>> {
    let first = loop {
        select! {
            recv(signals) -> _ => {
                let _ = watch.outgoing.send(STOP);
                break None;
            }
            recv(feed.updates) -> update => match update {
                Ok(Update::Snapshot(snapshot)) => {
                    let loading = matches!(snapshot.state, State::Loading | State::Failed | State::Finished)
                        && snapshot.steps.is_empty();
                    if !(after_loading && loading) {
                        break Some(snapshot);
                    }
                    let progress = snapshot.progress.as_ref().map(plain::progress_line);
                    let first_line = snapshot.log.first().map(|line| line.text.as_str());
                    rewrite_line(progress.as_deref().or(first_line).unwrap_or("starting…"));
                }
                Ok(Update::Closed) | Err(_) => break None,
                Ok(_) => {}
            },
        }
    };
    rewrite_line("");
    first
}

/// Replaces the terminal's line. Wrapping is off, so that a long line is cut and does not scroll.
fn rewrite_line(text: &str) {
    let line = format!("\r\x1b[2K\x1b[?7l{}\x1b[?7h", printable(text));
    let _ = io::stdout().write_all(line.as_bytes()).and_then(|()| io::stdout().flush());
}

fn show(feed: Feed, first: Arc<Snapshot>, role: Role) -> Result<Exit, Failure> {
    let (sender, updates) = bounded(1);
    let rest = feed.updates;
    thread::spawn(move || {
        [Update::Snapshot(first)].into_iter().chain(rest).all(|update| sender.send(update).is_ok())
    });
    let feed = Feed { updates, ..feed };
    let exit = panic::catch_unwind(AssertUnwindSafe(|| ui::run(feed, role)));
    Ok(exit.map_err(|_| Failure::run("the screen failed"))??)
}

fn await_end(watch: &Watch) -> Option<RunResult> {
    // Use a new channel, since the screen has handled the signals that came while it was open.
    let signals = receive_signals(&[SIGINT, SIGTERM]);
    if let Ok(ending) = watch.ended.recv_timeout(std::time::Duration::from_millis(300)) {
        return ending;
    }
    say("waiting for the run to stop; Ctrl-C ends it at once");
    loop {
        select! {
            recv(watch.ended) -> ending => return ending.ok().flatten(),
            recv(signals) -> signal => {
                let _ = watch.outgoing.send(if signal == Ok(SIGINT) { ClientRequest::Abort } else { STOP });
            }
        }
    }
}
