//! The sockets on which the job's Python processes tell of their lives.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use crate::protocol::ProcessMessage;

const LONGEST_LINE: usize = 16 << 20;

pub enum Received {
    Message(ProcessMessage),
    /// A line that `faulthandler` wrote as a fatal signal arrived.
    Fault(String),
    Closed,
}

pub struct Links {
    listener: UnixListener,
    links: Vec<Link>,
}

struct Link {
    stream: UnixStream,
    /// The start of a line whose end has yet to arrive.
    unread: Vec<u8>,
    pid: u32,
}

impl Links {
    pub fn listen(path: &Path) -> io::Result<Self> {
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, links: Vec::new() })
    }

    /// Returns everything that has been sent so far, with the sender's process id. It never waits.
    pub fn receive(&mut self) -> Vec<(u32, Received)> {
        for stream in self.listener.incoming().map_while(Result::ok) {
            let link = Link { stream, unread: Vec::new(), pid: 0 };
            self.links.extend(link.stream.set_nonblocking(true).ok().map(|()| link));
        }
        let mut received = Vec::new();
        self.links.retain_mut(|link| {
            let room = LONGEST_LINE.saturating_sub(link.unread.len()) as u64;
            let read = (&link.stream).take(room).read_to_end(&mut link.unread);
            let whole = link.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            for line in String::from_utf8_lossy(link.unread.drain(..whole).as_slice()).lines() {
                let message = serde_json::from_str(line).map(Received::Message);
                if let Ok(Received::Message(ProcessMessage::Started { pid, .. })) = message {
                    link.pid = pid;
                }
                received.push((link.pid, message.unwrap_or_else(|_| Received::Fault(line.into()))));
            }
            let is_open = read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            received.extend((!is_open).then_some((link.pid, Received::Closed)));
            is_open
        });
        received
    }
}
