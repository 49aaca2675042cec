//! Takes over the terminal, reads its keys, signals and hang-up, and restores it.

use std::fs::File;
use std::io::{self, IsTerminal, Read, stdin, stdout};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use crossterm::style::Print;
use crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, terminal};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use signal_hook::iterator::{Handle, Signals};

use super::keyboard::{Decoder, Input};

static TAKEN: AtomicBool = AtomicBool::new(false);

/// Presses and the wheel, in the SGR encoding. crossterm's command would report every movement too.
const MOUSE_ON: Print<&str> = Print("\x1b[?1000h\x1b[?1006h");
const MOUSE_OFF: Print<&str> = Print("\x1b[?1006l\x1b[?1000l");

/// The terminal is in raw mode, on its alternate screen, for as long as this lives.
pub struct Tty {
    pub inputs: Receiver<Input>,
    signals: Handle,
    /// Closing this socket wakes the keyboard thread, which then ends.
    _alive: UnixStream,
}

impl Tty {
    pub fn take() -> anyhow::Result<Self> {
        let keyboard = match stdin().is_terminal() {
            true => stdin().as_fd().try_clone_to_owned().map(File::from),
            false => File::open("/dev/tty"),
        };
        let keyboard =
            keyboard.context("the screen needs a terminal; without one, use --headless")?;
        let (sender, inputs) = crossbeam_channel::unbounded();
        let (alive, wake) = UnixStream::pair()?;
        let signals = Signals::new([SIGWINCH, SIGINT, SIGTERM, SIGHUP])?;
        let tty = Self { inputs, signals: signals.handle(), _alive: alive };

        restore_on_panic();
        terminal::enable_raw_mode().context("cannot take over the terminal")?;
        TAKEN.store(true, Ordering::SeqCst);
        execute!(
            stdout(),
            EnterAlternateScreen,
            MOUSE_ON,
            terminal::Clear(terminal::ClearType::All)
        )?;

        let from_signals = sender.clone();
        thread::spawn(move || forward_signals(signals, &from_signals));
        thread::spawn(move || {
            _ = forward_keys(keyboard, &wake, &sender);
            _ = sender.send(Input::HungUp);
        });
        Ok(tty)
    }

    /// False once a panic on any thread has given the terminal back.
    pub fn is_ours(&self) -> bool {
        TAKEN.load(Ordering::SeqCst)
    }
}

impl Drop for Tty {
    fn drop(&mut self) {
        self.signals.close();
        restore();
    }
}

/// Follows the convention of `NO_COLOR`.
pub fn has_colour() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

fn restore() {
    if TAKEN.swap(false, Ordering::SeqCst) {
        _ = execute!(stdout(), MOUSE_OFF, LeaveAlternateScreen, cursor::Show);
        _ = terminal::disable_raw_mode();
    }
}

/// Restores the terminal before a panic's message, which the alternate screen would hide.
fn restore_on_panic() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
        }));
    });
}

fn forward_signals(mut signals: Signals, inputs: &Sender<Input>) {
    for signal in &mut signals {
        _ = inputs.send(match signal {
            SIGWINCH => Input::Resized,
            SIGHUP => Input::HungUp,
            _ => Input::Interrupt,
        });
    }
}

/// Returns when the terminal is gone or `wake` is closed.
fn forward_keys(mut keyboard: File, wake: &UnixStream, inputs: &Sender<Input>) -> io::Result<()> {
    let (mut decoder, mut bytes) = (Decoder::default(), [0; 4096]);
    loop {
        let mut waits = [PollFd::new(&keyboard, PollFlags::IN), PollFd::new(wake, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
        if waits[0].revents() != PollFlags::IN || !waits[1].revents().is_empty() {
            return Ok(());
        }
        match keyboard.read(&mut bytes) {
            Ok(0) => return Ok(()),
            Ok(length) => {
                for key in decoder.keys(&bytes[..length]) {
                    _ = inputs.send(key);
                }
            }
            Err(e)
                if matches!(e.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
    }
}
