//! A program in a real pseudo-terminal, with an emulator on the other side.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use super::{DSTOP, Sandbox, wait_for};

pub struct Terminal {
    /// The pseudo-terminal's master and the writer for its keys, until the terminal is closed.
    ends: Option<(Box<dyn MasterPty + Send>, Box<dyn Write + Send>)>,
    child: Box<dyn Child + Send + Sync>,
    emulator: Arc<Mutex<vt100::Parser>>,
    reader: std::thread::JoinHandle<()>,
    modes_at_start: String,
}

impl Sandbox {
    /// Starts `dstop ARGS` in a terminal of 80 columns and 24 rows.
    pub fn terminal(&self, args: &[&str]) -> Terminal {
        self.terminal_of(80, 24, &[&[DSTOP], args].concat())
    }

    pub fn terminal_of(&self, cols: u16, rows: u16, command_line: &[&str]) -> Terminal {
        self.open_terminal(cols, rows, command_line, true)
    }

    /// A terminal that is not the program's controlling one, and so sends it no signal.
    pub fn foreign_terminal(&self, args: &[&str]) -> Terminal {
        self.open_terminal(80, 24, &[&[DSTOP], args].concat(), false)
    }

    fn open_terminal(&self, cols: u16, rows: u16, command_line: &[&str], own: bool) -> Terminal {
        let pty =
            native_pty_system().openpty(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        let mut command = CommandBuilder::from_argv(command_line.iter().map(Into::into).collect());
        command.set_controlling_tty(own);
        command.cwd(self.dir());
        command.env("DSTOP_RUNTIME_DIR", self.runtime_dir());
        command.env("TERM", "xterm-256color");
        let modes_at_start = format!("{:?}", pty.master.get_termios());
        let child = pty.slave.spawn_command(command).unwrap();
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(cells(rows), cells(cols), 0)));
        let (mut output, screen) =
            (pty.master.try_clone_reader().unwrap(), Arc::downgrade(&emulator));
        let reader = std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(count @ 1..) = output.read(&mut buffer)
                && let Some(screen) = screen.upgrade()
            {
                screen.lock().unwrap().process(&buffer[..count]);
            }
        });
        let keyboard = pty.master.take_writer().unwrap();
        Terminal { ends: Some((pty.master, keyboard)), child, emulator, reader, modes_at_start }
    }
}

impl Terminal {
    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn text(&self) -> String {
        self.emulator.lock().unwrap().screen().contents()
    }

    /// Returns the whole screen once the text is on it.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        wait_for(&format!("`{text}` on the screen"), || {
            let (closed, screen) = (self.reader.is_finished(), self.text());
            assert!(!closed || screen.contains(text), "the program ended without showing `{text}`");
            screen.contains(text).then_some(screen)
        })
    }

    pub fn press(&mut self, keys: &str) {
        self.ends.as_mut().unwrap().1.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, cols: u16, rows: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(cells(rows), cells(cols));
        self.ends.as_ref().unwrap().0.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
    }

    /// Waits for the program's end and its last output, and returns the exit code.
    #[track_caller]
    pub fn wait(&mut self) -> u32 {
        let status = wait_for("the program's end", || self.child.try_wait().unwrap());
        wait_for("the last output", || self.reader.is_finished().then_some(()));
        status.exit_code()
    }

    /// Closes the terminal under a program that keeps drawing, as a lost connection does.
    pub fn vanish(&mut self) {
        self.emulator = Arc::default();
        wait_for("the reader to let go", || self.reader.is_finished().then_some(()));
        self.ends = None;
    }

    pub fn is_full_screen(&self) -> bool {
        self.emulator.lock().unwrap().screen().alternate_screen()
    }

    #[track_caller]
    pub fn assert_restored(&self) {
        assert!(!self.is_full_screen(), "still on the alternate screen");
        assert!(!self.emulator.lock().unwrap().screen().hide_cursor(), "the cursor is hidden");
        assert_eq!(
            format!("{:?}", self.ends.as_ref().unwrap().0.get_termios()),
            self.modes_at_start
        );
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the screen ---\n{}", self.text());
        }
        if matches!(self.child.try_wait(), Ok(None)) {
            super::signal(self.pid(), rustix::process::Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

fn cells(count: u16) -> std::num::NonZeroU16 {
    count.try_into().unwrap()
}
