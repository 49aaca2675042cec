//! The threads that move lines between sockets and the supervisor, so that it never waits on one.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded, unbounded};
use serde::Serialize;

use super::link::{Inbound, PeerId, SupervisorLink};
use super::source_reader::SourceReader;
use crate::error::Failure;
use crate::protocol::Event;
use crate::transport::registry;
use crate::transport::wire::{
    self, CLIENT_VERSION, ClientResponse, MESSAGE_LIMIT, Opening, Reader,
};

/// A client with this many answers unread is dropped.
const CLIENT_BACKLOG: usize = 256;

pub fn listen(listener: UnixListener, sources: SourceReader, link: SupervisorLink) {
    thread::spawn(move || {
        for stream in listener.incoming() {
            let (sources, link) = (sources.clone(), link.clone());
            match stream {
                Ok(it) if registry::is_own(&it) => _ = thread::spawn(|| serve(it, sources, link)),
                Ok(_) => {}
                // The process is most likely out of descriptors, so wait for some to close.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    });
}

fn serve(stream: UnixStream, sources: SourceReader, link: SupervisorLink) {
    let stream = Arc::new(stream);
    let mut reader = Reader::new(&*stream, MESSAGE_LIMIT);
    match reader.read() {
        Ok(Some(Opening::Hello(hello))) => {
            let (peer, rank, reading) = (PeerId::next(), hello.rank, link.reading());
            let (orders, outbox) = unbounded();
            write_all(stream.clone(), outbox);
            link.send(Inbound::Source { peer, hello, orders });
            sources.add(peer, rank, stream.clone(), reader, reading);
        }
        Ok(Some(Opening::Client { version: CLIENT_VERSION })) => {
            read_requests(greet_client(&stream, &link), reader, &link);
        }
        Ok(Some(Opening::Client { .. })) => {
            let refusal = "another version of dstop started this run; use that one to reach it";
            let _ = wire::write(&*stream, &ClientResponse::Ended(Err(Failure::run(refusal))));
        }
        Ok(None) => {}
        Err(error) => link.event(None, Event::Log(format!("refused a connection: {error}"))),
    }
}

/// Serves the screen that started this supervisor, which is a client from the first moment.
pub fn adopt(stream: UnixStream, link: SupervisorLink) {
    let stream = Arc::new(stream);
    let peer = greet_client(&stream, &link);
    thread::spawn(move || read_requests(peer, Reader::new(&*stream, MESSAGE_LIMIT), &link));
}

fn greet_client(stream: &Arc<UnixStream>, link: &SupervisorLink) -> PeerId {
    let (peer, (responses, outbox)) = (PeerId::next(), bounded(CLIENT_BACKLOG));
    let writer = write_all(stream.clone(), outbox);
    link.send(Inbound::Client { peer, responses, writer });
    peer
}

fn read_requests(peer: PeerId, mut reader: Reader<impl Read>, link: &SupervisorLink) {
    while let Ok(Some(request)) = reader.read() {
        link.send(Inbound::Requested { peer, request });
    }
    link.send(Inbound::Gone { peer });
}

/// Dropping the sender closes the connection, once what was sent has been written.
fn write_all<T: Serialize + Send + 'static>(
    stream: Arc<UnixStream>,
    outbox: Receiver<T>,
) -> thread::JoinHandle<()> {
    thread::spawn(move || {
        let _ = outbox.iter().try_for_each(|message| wire::write(&*stream, &message));
        // Shut down only writing, since a dead peer's last lines may still be unread.
        let _ = stream.shutdown(Shutdown::Write);
    })
}
