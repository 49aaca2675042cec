//! The connections between the hosts of a run, for the engine and for Python jobs alike.
//!
//! The Noise protocol encrypts them, with the run's token as its pre-shared key, so each end knows
//! that the other holds the token.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snow::StatelessTransportState;

use super::wire::{self, MESSAGE_LIMIT, Reader, WireError};

const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// Hosts of different versions fail the handshake, since their messages may differ.
const VERSION: &str = concat!("dstop ", env!("CARGO_PKG_VERSION"));
/// If set, hosts must also agree on this, which unlike the token is never in the job's store.
const SECRET_VARIABLE: &str = "DSTOP_RELAY_SECRET";
const LARGEST_FRAME: usize = u16::MAX as usize;
const TAG_BYTES: usize = 16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Further connections are closed while this many have yet to show the token.
const MOST_HANDSHAKES: usize = 256;
const KEEP_ALIVE: Duration = Duration::from_secs(1);
const CLOCK_READINGS: usize = 8;

/// Where the first host listens, and the run's token.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub address: SocketAddr,
    token: [u8; 32],
}

pub struct Connection<T> {
    pub incoming: Incoming,
    pub outgoing: Outgoing<T>,
    /// On the first host: how far the other host's clock is ahead.
    pub ahead_ns: i64,
}

pub struct Incoming(Reader<Frames>);

/// Messages wait here for a thread that writes them, so sending never blocks.
pub struct Outgoing<T> {
    pub queue: Sender<T>,
    written: Receiver<()>,
}

/// Listens on a free port of this address. Each host that shows the token is given to `serve`, on
/// a thread of its own. A connection ends once the other side has been silent for `patience`.
pub fn listen<T: Serialize + Send + 'static>(
    address: IpAddr,
    patience: Duration,
    serve: impl Fn(Connection<T>) + Clone + Send + 'static,
) -> io::Result<Invitation> {
    // Under `srun` every rank connects by itself, and the usual limit is 1,024 descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let (listener, mut token) = (TcpListener::bind((address, 0))?, [0; 32]);
    getrandom::fill(&mut token).map_err(io::Error::other)?;
    let invitation = Invitation { address: listener.local_addr()?, token };
    let (begun, ended) = bounded(MOST_HANDSHAKES);
    thread::spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream.inspect_err(|_| thread::sleep(KEEP_ALIVE)) else { continue };
            if begun.try_send(()).is_ok() {
                let (serve, ended) = (serve.clone(), ended.clone());
                thread::spawn(move || {
                    let connection = open(stream, &token, false, patience);
                    let _ = ended.try_recv();
                    connection.map(serve).ok()
                });
            }
        }
    });
    Ok(invitation)
}

pub fn connect<T: Serialize + Send + 'static>(
    invitation: &Invitation,
    patience: Duration,
) -> io::Result<Connection<T>> {
    let stream = TcpStream::connect_timeout(&invitation.address, HANDSHAKE_TIMEOUT)?;
    open(stream, &invitation.token, true, patience).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => io::Error::other(format!(
            "it refused this host; both need the same version of dstop, and the same \
             {SECRET_VARIABLE} if that is set"
        )),
        _ => error,
    })
}

fn open<T: Serialize + Send + 'static>(
    stream: TcpStream,
    token: &[u8; 32],
    is_initiator: bool,
    patience: Duration,
) -> io::Result<Connection<T>> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let keys = Arc::new(handshake(&stream, token, is_initiator)?);
    let stream = Arc::new(stream);
    let frames = || Frames::new(stream.clone(), keys.clone());
    let (mut reader, mut writer) = (frames(), frames());
    // A replayed handshake gets no further than this, since it cannot encrypt an answer.
    let ahead_ns = compare_clocks(&mut reader, &mut writer, is_initiator)?;
    stream.set_read_timeout(Some(patience))?;
    let ((queue, messages), (done, written)) = (unbounded(), bounded(0));
    thread::spawn(move || {
        let _ = write_all(writer, &messages);
        let _ = stream.shutdown(Shutdown::Write);
        drop(done);
    });
    // The limit is a rank's, plus a few bytes for the relay's wrapper.
    let incoming = Incoming(Reader::new(reader, MESSAGE_LIMIT + 64));
    Ok(Connection { incoming, outgoing: Outgoing { queue, written }, ahead_ns })
}

fn handshake(
    stream: &TcpStream,
    token: &[u8; 32],
    is_initiator: bool,
) -> io::Result<StatelessTransportState> {
    let secret = env::var_os(SECRET_VARIABLE).unwrap_or_default().into_vec();
    let prologue = [VERSION.as_bytes(), &secret].concat();
    let begin = || {
        let builder = snow::Builder::new(NOISE.parse()?).prologue(&prologue)?.psk(0, token)?;
        if is_initiator { builder.build_initiator() } else { builder.build_responder() }
    };
    let (mut state, mut buffer) = (begin().map_err(io::Error::other)?, [0; 256]);
    while !state.is_handshake_finished() {
        if state.is_my_turn() {
            let length = state.write_message(&[], &mut buffer).map_err(io::Error::other)?;
            write_frame(stream, &buffer[..length])?;
        } else {
            let frame = read_frame(stream, buffer.len())?;
            state.read_message(&frame, &mut buffer).map_err(io::Error::other)?;
        }
    }
    state.into_stateless_transport_mode().map_err(io::Error::other)
}

/// The first host asks for the other's time, and trusts the answer that came quickest.
fn compare_clocks(reader: &mut Frames, writer: &mut Frames, is_asked: bool) -> io::Result<i64> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as i64);
    let (mut best, mut time) = ((i64::MAX, 0), [0; 8]);
    for _ in 0..CLOCK_READINGS {
        let asked = now();
        if is_asked {
            reader.read_exact(&mut time)?;
            writer.write_all(&now().to_be_bytes())?;
        } else {
            writer.write_all(&asked.to_be_bytes())?;
            reader.read_exact(&mut time)?;
            let round_trip = now() - asked;
            let ahead = i64::from_be_bytes(time).wrapping_sub(asked + round_trip / 2);
            best = best.min((round_trip, ahead));
        }
    }
    Ok(best.1)
}

fn write_all<T: Serialize>(frames: Frames, messages: &Receiver<T>) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(LARGEST_FRAME - TAG_BYTES, frames);
    loop {
        match messages.recv_timeout(KEEP_ALIVE) {
            Ok(message) => wire::write(&mut writer, &message)?,
            // An empty frame shows that this host is still there.
            Err(RecvTimeoutError::Timeout) => _ = writer.get_mut().write(&[])?,
            Err(RecvTimeoutError::Disconnected) => return writer.flush(),
        }
        if messages.is_empty() {
            writer.flush()?;
        }
    }
}

/// How a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lost {
    Closed,
    Silent,
}

impl Incoming {
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Lost> {
        let lost = match self.0.read() {
            Ok(Some(message)) => return Ok(message),
            Err(WireError::Io(error)) if error.kind() != ErrorKind::UnexpectedEof => Lost::Silent,
            _ => Lost::Closed,
        };
        // This also frees a writer that waits for a host that has gone.
        let _ = self.0.stream.get_ref().stream.shutdown(Shutdown::Both);
        Err(lost)
    }
}

impl<T> Outgoing<T> {
    pub fn send(&self, message: T) {
        let _ = self.queue.send(message);
    }

    /// Waits until all messages are written, or the deadline has come.
    pub fn close(self, deadline: Instant) {
        drop(self.queue);
        let _ = self.written.recv_deadline(deadline);
    }
}

/// One direction of a connection, as plain bytes.
struct Frames {
    stream: Arc<TcpStream>,
    keys: Arc<StatelessTransportState>,
    nonce: u64,
    unread: io::Cursor<Vec<u8>>,
}

impl Frames {
    fn new(stream: Arc<TcpStream>, keys: Arc<StatelessTransportState>) -> Self {
        Self { stream, keys, nonce: 0, unread: io::Cursor::default() }
    }
}

impl Read for Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.position() == self.unread.get_ref().len() as u64 {
            let frame = read_frame(&self.stream, LARGEST_FRAME)?;
            let mut plain = vec![0; frame.len()];
            let length = self.keys.read_message(self.nonce, &frame, &mut plain);
            plain.truncate(length.map_err(io::Error::other)?);
            (self.unread, self.nonce) = (io::Cursor::new(plain), self.nonce + 1);
        }
        self.unread.read(buffer)
    }
}

impl Write for Frames {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(LARGEST_FRAME - TAG_BYTES)];
        let mut frame = vec![0; bytes.len() + TAG_BYTES];
        self.keys.write_message(self.nonce, bytes, &mut frame).map_err(io::Error::other)?;
        self.nonce += 1;
        write_frame(&self.stream, &frame).and(Ok(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_frame(mut stream: &TcpStream, frame: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(frame.len() as u16).to_be_bytes(), frame].concat())
}

fn read_frame(mut stream: &TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let length = Some(u16::from_be_bytes(length).into()).filter(|&length| length <= limit);
    let mut frame = vec![0; length.ok_or(ErrorKind::InvalidData)?];
    stream.read_exact(&mut frame).and(Ok(frame))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    /// Listens on loopback, and sends each message back in capitals.
    fn echo() -> (Invitation, Receiver<i64>) {
        let (admitted, all) = unbounded();
        let serve = move |mut connection: Connection<String>| {
            let _ = admitted.send(connection.ahead_ns);
            while let Ok(text) = connection.incoming.receive::<String>() {
                connection.outgoing.send(text.to_uppercase());
            }
        };
        (listen(Ipv4Addr::LOCALHOST.into(), PATIENCE, serve).unwrap(), all)
    }

    #[test]
    fn only_a_holder_of_the_token_is_admitted() {
        let (invitation, admitted) = echo();
        let wrong = Invitation { token: [7; 32], ..invitation.clone() };
        let refusal = connect::<String>(&wrong, PATIENCE).err().unwrap();
        assert!(refusal.to_string().contains("refused this host"), "{refusal}");
        let mut plain = TcpStream::connect(invitation.address).unwrap();
        plain.write_all(b"\"hello\"\n").unwrap();
        assert_eq!(plain.read(&mut [0]).unwrap_or(0), 0);
        assert!(admitted.is_empty());

        let mut connection = connect(&invitation, PATIENCE).unwrap();
        connection.outgoing.send("a".repeat(200_000));
        assert_eq!(connection.incoming.receive(), Ok("A".repeat(200_000)));
        assert_eq!(admitted.len(), 1);
        connection.outgoing.close(Instant::now() + PATIENCE);
        assert_eq!(connection.incoming.receive::<String>(), Err(Lost::Closed));
    }

    #[test]
    fn nothing_readable_crosses_the_network() {
        let (invitation, _admitted) = echo();
        let proxy = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let through = Invitation { address: proxy.local_addr().unwrap(), ..invitation.clone() };
        let seen = thread::spawn(move || {
            let mut near = proxy.accept().unwrap().0;
            let mut far = TcpStream::connect(invitation.address).unwrap();
            let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from, &mut to));
            let (mut seen, mut buffer) = (Vec::new(), [0; 4096]);
            while let Ok(length @ 1..) = near.read(&mut buffer) {
                far.write_all(&buffer[..length]).unwrap();
                seen.extend(&buffer[..length]);
            }
            seen
        });
        let mut connection = connect(&through, PATIENCE).unwrap();
        connection.outgoing.send("the loss is 2.5");
        assert_eq!(connection.incoming.receive(), Ok("THE LOSS IS 2.5".to_owned()));
        connection.outgoing.close(Instant::now() + PATIENCE);
        let seen: Vec<u8> = seen.join().unwrap();
        assert!(seen.len() > 100 && memchr::memmem::find(&seen, b"the loss").is_none());
    }
}
