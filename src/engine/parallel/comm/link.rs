//! The messages that cross a stage boundary.
//!
//! A message is a frame whose size both ends know. It holds a header and, if they are small and
//! no larger than last time, the tensors; otherwise those follow it. An absent gradient keeps its
//! slot, so how many messages cross, and how many slots they have, never depends on values.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{Group, Pending};
use crate::engine::ffi::tensors::element_bytes;

const HEADER_WORDS: usize = 512;
const HEADER_BYTES: i64 = 8 * HEADER_WORDS as i64;
/// The most tensor bytes in a frame. Beyond this, a second message costs little next to compute.
const MOST_INLINE_BYTES: u64 = 1 << 20;
const ABSENT: i64 = -1;
const KINDS: [Kind; 12] = {
    use Kind::*;
    [
        Float,
        BFloat16,
        Half,
        Double,
        Bool,
        Uint8,
        Int8,
        Int16,
        Int,
        Int64,
        ComplexFloat,
        ComplexDouble,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub step: u64,
    pub micro_batch: u32,
    pub direction: Direction,
}

impl Label {
    fn words(self) -> [i64; 3] {
        [self.step as i64, self.micro_batch.into(), self.direction as i64]
    }
}

#[derive(Debug, PartialEq)]
struct Slot {
    kind: Kind,
    requires_grad: bool,
    shape: Vec<i64>,
}

fn encode(label: Label, slots: &[Option<Tensor>]) -> Result<Vec<i64>> {
    let mut words = label.words().to_vec();
    words.push(slots.len() as i64);
    for slot in slots {
        let Some(tensor) = slot else {
            words.push(ABSENT);
            continue;
        };
        let kind = KINDS.iter().position(|&kind| kind == tensor.kind());
        let kind =
            kind.with_context(|| format!("a {:?} tensor cannot cross stages", tensor.kind()))?;
        words.extend([kind as i64, tensor.requires_grad().into(), tensor.dim() as i64]);
        words.extend(tensor.size());
    }
    let count = slots.len();
    ensure!(
        words.len() <= HEADER_WORDS,
        "{count} tensors are too many to cross stages; stack some of them"
    );
    words.resize(HEADER_WORDS, 0);
    Ok(words)
}

fn decode(expected: Label, words: &[i64]) -> Result<Vec<Option<Slot>>> {
    ensure!(
        words.starts_with(&expected.words()),
        "the stages are out of step: {expected:?} was due"
    );
    let mut words = words[3..].iter().copied();
    let mut next = || words.next().context("a stage's header is cut short");
    let mut slots = Vec::new();
    for _ in 0..next()? {
        slots.push(match next()? {
            ABSENT => None,
            kind => Some(Slot {
                kind: *KINDS.get(kind as usize).context("a stage's header names no known type")?,
                requires_grad: next()? != 0,
                shape: (0..next()?).map(|_| next()).collect::<Result<_>>()?,
            }),
        });
    }
    Ok(slots)
}

/// One direction of a boundary.
struct Channel {
    group: Group,
    /// The bytes that the next frame has after its header. Both ends work it out alike.
    inline_bytes: Cell<u64>,
    /// The next frame's receive, posted early. Gloo can then send the frame at once, without
    /// waiting for one of its threads to be scheduled on a busy core.
    awaited: Cell<Option<Pending>>,
}

impl Channel {
    fn peer(&self) -> usize {
        1 - self.group.rank
    }

    /// Whether this message's tensors fit in its frame. Also sizes the next frame to match them.
    fn inlines(&self, bytes: u64, device: Device) -> bool {
        let small = bytes <= MOST_INLINE_BYTES && device == Device::Cpu;
        bytes <= self.inline_bytes.replace(if small { bytes } else { 0 })
    }

    fn await_frame(&self) -> Result<Pending> {
        let length = HEADER_BYTES + self.inline_bytes.get() as i64;
        self.group.receive(&Tensor::empty([length], (Kind::Uint8, Device::Cpu)), self.peer())
    }
}

/// One end of a boundary. Each direction has its own group, since NCCL runs a group's sends and
/// receives in order and 1F1B has both ends send at once.
pub struct Link {
    channels: [Channel; 2],
    device: Device,
    sent: RefCell<VecDeque<Vec<Pending>>>,
    /// The limit on unfinished sends: the number of stages, since no schedule runs further ahead.
    most_unfinished: usize,
}

impl Link {
    pub fn new(forward: Group, backward: Group, device: Device, stages: u32) -> Self {
        let channel =
            |group| Channel { group, inline_bytes: Cell::new(0), awaited: Cell::new(None) };
        let channels = [forward, backward].map(channel);
        Self { channels, device, sent: RefCell::default(), most_unfinished: stages as usize }
    }

    /// Starts to send a message, and returns its size in bytes without waiting for it to arrive.
    pub fn send(&self, label: Label, slots: &[Option<Tensor>]) -> Result<u64> {
        let channel = &self.channels[label.direction as usize];
        let dense = |tensor: &Tensor| tensor.detach().to_device(self.device).contiguous();
        let mut tensors: Vec<_> = slots.iter().flatten().map(dense).collect();
        let (bytes, mut spare) = (size(&tensors), channel.inline_bytes.get());
        let mut frame = vec![Tensor::from_slice(&encode(label, slots)?)];
        if channel.inlines(bytes, self.device) {
            frame.extend(tensors.drain(..).filter(|tensor| tensor.numel() > 0));
            spare -= bytes;
        }
        frame.push(Tensor::zeros([spare as i64], (Kind::Uint8, Device::Cpu)));
        tensors.insert(0, Tensor::cat(&frame.iter().map(as_bytes).collect::<Vec<_>>(), 0));
        let message = tensors.iter().map(|tensor| channel.group.send(tensor, channel.peer()));
        self.sent.borrow_mut().push_back(message.collect::<Result<_>>()?);
        self.finish_all_but(self.most_unfinished)?;
        Ok(bytes)
    }

    /// Receives a message and its size. The tensors are leaves, with the sender's `requires_grad`.
    pub fn receive(&self, label: Label) -> Result<(Vec<Option<Tensor>>, u64)> {
        let channel = &self.channels[label.direction as usize];
        let frame = channel.awaited.take().map_or_else(|| channel.await_frame(), Ok)?.finish()?;
        let header = frame.narrow(0, 0, HEADER_BYTES).view_dtype(Kind::Int64);
        let slots = decode(label, &Vec::try_from(header)?)?;
        let empty = |slot: &Slot| Tensor::empty(slot.shape.as_slice(), (slot.kind, self.device));
        let tensors: Vec<_> = slots.iter().flatten().map(empty).collect();
        let (bytes, mut arriving) = (size(&tensors), Vec::new());
        let (inlined, mut offset) = (channel.inlines(bytes, self.device), HEADER_BYTES);
        for tensor in &tensors {
            if inlined {
                let mut target = as_bytes(tensor);
                target.copy_(&frame.narrow(0, offset, target.numel() as i64));
                offset += target.numel() as i64;
            } else {
                arriving.push(channel.group.receive(tensor, channel.peer())?);
            }
        }
        arriving.into_iter().try_for_each(|pending| pending.finish().map(drop))?;
        channel.awaited.set(Some(channel.await_frame()?));
        let mut tensors = tensors.into_iter();
        let mut fill = |slot: Slot| Some(tensors.next()?.set_requires_grad(slot.requires_grad));
        Ok((slots.into_iter().map(|slot| slot.and_then(&mut fill)).collect(), bytes))
    }

    pub fn flush(&self) -> Result<()> {
        self.finish_all_but(0)
    }

    fn finish_all_but(&self, count: usize) -> Result<()> {
        let mut sent = self.sent.borrow_mut();
        let done = sent.len().saturating_sub(count);
        sent.drain(..done).flatten().try_for_each(|pending| pending.finish().map(drop))
    }
}

fn size(tensors: &[Tensor]) -> u64 {
    tensors.iter().map(element_bytes).sum()
}

/// Views a contiguous tensor as bytes. The stride is set, since a lone element may have any stride.
fn as_bytes(tensor: &Tensor) -> Tensor {
    tensor.as_strided([tensor.numel() as i64], [1], None).view_dtype(Kind::Uint8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gradient_tail_keeps_its_slots() {
        let label = Label { step: 7, micro_batch: 2, direction: Direction::Backward };
        let nan = Tensor::full([2, 3], f64::NAN, (Kind::Float, Device::Cpu));
        let words = encode(label, &[None, Some(nan), None, None]).unwrap();
        assert_eq!(words.len(), encode(label, &[None, None, None, None]).unwrap().len());
        let slot = Slot { kind: Kind::Float, requires_grad: false, shape: vec![2, 3] };
        assert_eq!(decode(label, &words).unwrap(), [None, Some(slot), None, None]);
        let error = decode(Label { micro_batch: 3, ..label }, &words).unwrap_err();
        assert!(error.to_string().contains("out of step"));
    }
}
