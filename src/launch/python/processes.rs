//! The job's Python processes, as their links to the launcher describe them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use rustix::process::{Pid, WaitOptions, waitpid};

use super::exit;
use crate::protocol::{Exit, ProcessMessage};

pub struct Processes {
    listener: UnixListener,
    links: Vec<Link>,
    by_pid: BTreeMap<u32, Process>,
}

struct Link {
    stream: UnixStream,
    /// The start of a line whose end has yet to arrive.
    unread: Vec<u8>,
    pid: u32,
}

#[derive(Default)]
struct Process {
    parent: u32,
    rank: Option<u32>,
    is_linked: bool,
    lost_peer: bool,
    exit: Option<Exit>,
}

impl Processes {
    pub fn listen(path: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, links: Vec::new(), by_pid: BTreeMap::new() })
    }

    pub fn set_rank(&mut self, pid: u32, rank: u32) {
        self.by_pid.entry(pid).or_default().rank = Some(rank);
    }

    /// Takes in everything that has been sent so far, without waiting.
    pub fn receive(&mut self) {
        for stream in self.listener.incoming().map_while(Result::ok) {
            let link = Link { stream, unread: Vec::new(), pid: 0 };
            self.links.extend(link.stream.set_nonblocking(true).ok().map(|()| link));
        }
        let mut links = std::mem::take(&mut self.links);
        links.retain_mut(|link| {
            let read = link.stream.read_to_end(&mut link.unread);
            let whole = link.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            for line in link.unread.drain(..whole).as_slice().split(|&byte| byte == b'\n') {
                if let Ok(message) = serde_json::from_slice(line) {
                    self.apply(&mut link.pid, message);
                }
            }
            let is_open = read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            self.by_pid.entry(link.pid).and_modify(|process| process.is_linked = is_open);
            is_open
        });
        self.links = links;
        self.by_pid.retain(|_, process| process.is_linked || process.rank.is_some());
    }

    fn apply(&mut self, sender: &mut u32, message: ProcessMessage) {
        match message {
            ProcessMessage::Started { pid, parent, rank } => {
                let is_worker = self.by_pid.get(&parent).is_some_and(|it| it.rank.is_some());
                let process = self.by_pid.entry(pid).or_default();
                (*sender, process.parent) = (pid, parent);
                process.rank = process.rank.or(rank.filter(|_| !is_worker));
            }
            ProcessMessage::Raised { lost_peer } => {
                self.by_pid.entry(*sender).and_modify(|process| process.lost_peer = lost_peer);
            }
            ProcessMessage::ChildEnded { pid, exit } => {
                self.by_pid.entry(pid).and_modify(|process| process.exit = Some(exit));
            }
        }
    }

    /// Reads the exits of ranks that have become dstop's children. Returns whether all are known.
    pub fn collect_ranks(&mut self) -> bool {
        let mut all_known = true;
        let open = self.by_pid.iter_mut().filter(|(_, it)| it.rank.is_some() && it.exit.is_none());
        for (&pid, process) in open {
            match waitpid(Pid::from_raw(pid as i32), WaitOptions::NOHANG) {
                Ok(Some((_, status))) => {
                    process.exit = Some(exit::of_status(ExitStatus::from_raw(status.as_raw())));
                }
                Ok(None) => all_known = false,
                // The rank's own parent reports a failure before it ends.
                Err(_) => {
                    let is_either = |link: &Link| [pid, process.parent].contains(&link.pid);
                    all_known &= !self.links.iter().any(is_either);
                }
            }
        }
        all_known
    }

    /// Forgets the ranks that have ended, so that only failures from now on are found.
    pub fn forget_ended(&mut self) {
        self.by_pid.retain(|_, process| process.exit.is_none());
    }

    /// A rank that ended neither well, nor of a signal that `stop` sends, nor for want of a peer.
    pub fn failed_rank(&self) -> Option<(u32, Exit)> {
        let ranks = self.by_pid.values().filter(|process| !process.lost_peer);
        let mut exits = ranks.filter_map(|process| process.rank.zip(process.exit));
        exits.find(|&(_, exit)| exit != Exit::Code(0) && !exit::is_of_stop_signal(exit))
    }
}
