//! A byte stream between two ranks. Each block follows its length, and a length of 0 ends it.

use std::io::{self, Cursor, Read, Write};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::engine::parallel::comm::Group;

pub struct RankWriter<'a> {
    group: &'a Group,
    receiver: usize,
}

impl<'a> RankWriter<'a> {
    pub fn new(group: &'a Group, receiver: usize) -> Self {
        Self { group, receiver }
    }

    /// Ends the stream. Nothing may be written afterwards.
    pub fn close(&self) -> Result<()> {
        self.send(&[])
    }

    fn send(&self, block: &[u8]) -> Result<()> {
        for message in [Tensor::from_slice(&[block.len() as i64]), Tensor::from_slice(block)] {
            drop(self.group.send(&message, self.receiver)?.finish()?);
        }
        Ok(())
    }
}

impl Write for RankWriter<'_> {
    fn write(&mut self, block: &[u8]) -> io::Result<usize> {
        if !block.is_empty() {
            self.send(block).map_err(io::Error::other)?;
        }
        Ok(block.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct RankReader<'a> {
    group: &'a Group,
    sender: usize,
    block: Cursor<Vec<u8>>,
    closed: bool,
}

impl<'a> RankReader<'a> {
    pub fn new(group: &'a Group, sender: usize) -> Self {
        Self { group, sender, block: Cursor::default(), closed: false }
    }

    fn next_block(&self) -> Result<Vec<u8>> {
        let receive = |length: i64, kind| {
            self.group.receive(&Tensor::empty([length], (kind, Device::Cpu)), self.sender)?.finish()
        };
        let length = receive(1, Kind::Int64)?.int64_value(&[0]);
        Ok(Vec::try_from(receive(length, Kind::Uint8)?)?)
    }
}

impl Read for RankReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.closed && self.block.position() == self.block.get_ref().len() as u64 {
            self.block = Cursor::new(self.next_block().map_err(io::Error::other)?);
            self.closed = self.block.get_ref().is_empty();
        }
        self.block.read(buffer)
    }
}
