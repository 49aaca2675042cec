//! The messages that cross a stage boundary.
//!
//! A message is a header of fixed size and then the tensors that it announces. An absent gradient
//! keeps its slot, so how many messages cross, and how many slots they have, never depends on values.

use std::cell::RefCell;
use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{Group, Pending};

const HEADER_WORDS: usize = 512;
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

/// One end of a boundary. Each direction has its own group, since NCCL runs a group's sends and
/// receives in order and 1F1B has both ends send at once.
pub struct Link {
    groups: [Group; 2],
    device: Device,
    sent: RefCell<VecDeque<Vec<Pending>>>,
    /// No schedule runs further ahead than the number of stages.
    most_unfinished: usize,
}

impl Link {
    pub fn new(forward: Group, backward: Group, device: Device, stages: u32) -> Self {
        Self {
            groups: [forward, backward],
            device,
            sent: RefCell::default(),
            most_unfinished: stages as usize,
        }
    }

    /// Returns the bytes without waiting for them to arrive.
    pub fn send(&self, label: Label, slots: &[Option<Tensor>]) -> Result<u64> {
        let group = &self.groups[label.direction as usize];
        let peer = 1 - group.rank;
        let mut message = vec![group.send(&Tensor::from_slice(&encode(label, slots)?), peer)?];
        for tensor in slots.iter().flatten() {
            message.push(group.send(&tensor.detach().to_device(self.device).contiguous(), peer)?);
        }
        self.sent.borrow_mut().push_back(message);
        self.finish_all_but(self.most_unfinished)?;
        Ok(bytes(slots))
    }

    /// The tensors are leaves, and want a gradient if the sender's did.
    pub fn receive(&self, label: Label) -> Result<(Vec<Option<Tensor>>, u64)> {
        let group = &self.groups[label.direction as usize];
        let peer = 1 - group.rank;
        let header = Tensor::empty([HEADER_WORDS as i64], (Kind::Int64, Device::Cpu));
        let slots = decode(label, &Vec::try_from(group.receive(&header, peer)?.finish()?)?)?;
        let start = |slot: &Slot| {
            let pending = group
                .receive(&Tensor::empty(slot.shape.as_slice(), (slot.kind, self.device)), peer);
            pending.map(|pending| (pending, slot.requires_grad))
        };
        let started: Vec<_> =
            slots.iter().map(|slot| slot.as_ref().map(start).transpose()).collect::<Result<_>>()?;
        let finish =
            |(pending, wanted): (Pending, bool)| Ok(pending.finish()?.set_requires_grad(wanted));
        let tensors: Vec<_> =
            started.into_iter().map(|slot| slot.map(finish).transpose()).collect::<Result<_>>()?;
        let bytes = bytes(&tensors);
        Ok((tensors, bytes))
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

fn bytes(slots: &[Option<Tensor>]) -> u64 {
    slots
        .iter()
        .flatten()
        .map(|tensor| (tensor.numel() * tensor.kind().elt_size_in_bytes()) as u64)
        .sum()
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
