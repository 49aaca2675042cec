//! One JSON value a line, with a limit; and what clients and a supervisor say to each other.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::delta::Delta;
use crate::error::RunResult;
use crate::profile::{HookRow, Snapshot};
use crate::protocol::{Hello, Outcome, Real, State};
use crate::units;

/// The version of what clients and a supervisor say to each other.
pub const CLIENT_VERSION: u32 = 2;
/// The longest line from a source or a client. The parser limits nesting to 128 levels.
pub const MESSAGE_LIMIT: usize = 64 << 20;
/// The longest line from a supervisor, which may hold a whole snapshot.
pub const ANSWER_LIMIT: usize = 512 << 20;
/// The most that one read takes from a stream.
pub const BUFFER_BYTES: usize = 64 << 10;

/// The first line on a supervisor's socket.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening {
    Hello(Hello),
    Client { version: u32 },
}

/// A message from a supervisor to a client.
#[derive(Serialize, Deserialize, strum::EnumTryAs)]
#[serde(rename_all = "snake_case")]
pub enum ClientResponse {
    Summary(Summary),
    Snapshot(Arc<Snapshot>),
    /// The changes since the last snapshot or delta on this connection.
    Delta(Box<Delta>),
    Hooks(Vec<HookRow>),
    Reply {
        ticket: u64,
        outcome: Outcome,
    },
    /// The last line.
    Ended(RunResult),
}

/// A row of `dstop ls`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    pub pid: u32,
    pub state: State,
    pub step: u64,
    pub total_steps: Option<u64>,
    pub ranks: u32,
    pub model: Option<String>,
    pub dir: Option<String>,
    pub loss: Option<Real>,
    pub step_ns: Option<u64>,
    /// The kind of the worst finding that is not past.
    pub finding: Option<String>,
    /// The Python processes that the run watches on this host.
    #[serde(default)]
    pub watched: Vec<u32>,
}

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("a message is longer than the limit of {}", units::bytes(*.0 as u64))]
    TooLong(usize),
    /// A line was not a valid message. The next line can still be read.
    #[error("a message cannot be understood: {0}")]
    Malformed(serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Gathers messages from the pieces in which a stream delivers them.
pub struct Decoder {
    /// The start of a line whose end has not arrived.
    line: Vec<u8>,
    limit: usize,
}

impl Decoder {
    /// Takes `bytes` up to the end of their first line. Returns `None` if they hold no such end.
    pub fn next<T>(
        &mut self,
        bytes: &mut &[u8],
        parse: fn(&str) -> serde_json::Result<T>,
    ) -> Result<Option<T>, WireError> {
        let end = memchr::memchr(b'\n', bytes);
        let piece = &bytes[..end.unwrap_or(bytes.len())];
        *bytes = bytes.get(piece.len() + 1..).unwrap_or_default();
        if self.line.len() + piece.len() > self.limit {
            return Err(WireError::TooLong(self.limit));
        }
        // A line that came in one piece is parsed where it lies.
        if end.is_none() || self.is_in_mid_line() {
            self.line.extend_from_slice(piece);
        }
        let Some(_) = end else { return Ok(None) };
        let line = if self.is_in_mid_line() { &self.line } else { piece };
        // Checking a whole line's UTF-8 is faster than the parser's check of each string.
        let message = str::from_utf8(line).map_err(serde::de::Error::custom).and_then(parse);
        self.line.clear();
        self.line.shrink_to(4 << 20);
        message.map(Some).map_err(WireError::Malformed)
    }

    pub fn is_in_mid_line(&self) -> bool {
        !self.line.is_empty()
    }
}

pub struct Reader<R> {
    pub stream: BufReader<R>,
    pub decoder: Decoder,
}

impl<R: Read> Reader<R> {
    pub fn new(stream: R, limit: usize) -> Self {
        let decoder = Decoder { line: Vec::new(), limit };
        Self { stream: BufReader::with_capacity(BUFFER_BYTES, stream), decoder }
    }

    /// Reads a message; `None` at the end. A line cut short by its sender's death is ignored.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>, WireError> {
        loop {
            let mut bytes = match self.stream.fill_buf() {
                Ok([]) => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            };
            let length = bytes.len();
            let message = self.decoder.next(&mut bytes, |line| serde_json::from_str(line));
            let used = length - bytes.len();
            self.stream.consume(used);
            if !matches!(message, Ok(None)) {
                return message;
            }
        }
    }
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::protocol::{Activity, Event, Real, Report, Step};

    /// Hands out a few bytes at a time, as a socket may.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let most = self.1.min(buffer.len());
            self.0.read(&mut buffer[..most])
        }
    }

    fn event() -> impl Strategy<Value = Event> {
        prop_oneof![
            "(?s).{0,40}".prop_map(Event::Log),
            any::<(u64, Option<String>)>().prop_map(|(step, module)| Event::Activity(Activity {
                step,
                module,
                waiting: None
            })),
            (any::<u64>(), prop::num::f64::ANY).prop_map(|(step, loss)| {
                let steps = vec![Step { step, loss: Some(Real(loss)), ..Step::default() }];
                Event::Report(Box::new(Report { steps, ..Report::default() }))
            }),
            Just(Event::Done),
        ]
    }

    fn encode(events: &[Event]) -> Vec<u8> {
        let mut bytes = Vec::new();
        events.iter().for_each(|event| write(&mut bytes, event).unwrap());
        bytes
    }

    /// Everything that can be read, as a supervisor reads it.
    fn decode(stream: impl Read) -> Vec<Event> {
        let (mut reader, mut events) = (Reader::new(stream, MESSAGE_LIMIT), Vec::new());
        loop {
            match reader.read() {
                Ok(Some(event)) => events.push(event),
                Err(WireError::Malformed(_)) => {}
                Ok(None) | Err(_) => return events,
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_stream_cut_anywhere_gives_its_whole_lines(
            events in prop::collection::vec(event(), 0..8),
            cut: prop::sample::Index,
            chunk in 1..50usize,
        ) {
            let bytes = encode(&events);
            let kept = &bytes[..cut.index(bytes.len() + 1)];
            let whole = kept.iter().filter(|byte| **byte == b'\n').count();
            prop_assert_eq!(decode(Trickle(kept, chunk)), &events[..whole]);
            prop_assert_eq!(decode(Trickle(&bytes, chunk)), events);
        }

        #[test]
        fn a_damaged_line_does_not_harm_the_next(
            first in event(),
            second in event(),
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6),
        ) {
            let mut bytes = encode(&[first]);
            let length = bytes.len() - 1;
            damage.iter().for_each(|(place, byte)| bytes[place.index(length)] = *byte);
            bytes.extend(encode(std::slice::from_ref(&second)));
            prop_assert_eq!(decode(bytes.as_slice()).pop(), Some(second));
        }
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        let mut reader = Reader::new(io::repeat(b' '), 1000);
        assert!(matches!(reader.read::<Event>(), Err(WireError::TooLong(1000))));
        assert!(reader.decoder.line.len() <= 1000);
        let exact = format!("{:1000}\n", "\"done\"");
        assert_eq!(Reader::new(exact.as_bytes(), 1000).read().unwrap(), Some(Event::Done));
    }

    #[test]
    fn deep_nesting_is_refused() {
        let line = format!("{{\"run\":{{\"config\":{}\n", "[".repeat(100_000));
        let outcome = Reader::new(line.as_bytes(), MESSAGE_LIMIT).read::<Event>();
        assert!(outcome.unwrap_err().to_string().contains("recursion limit"));
    }
}
