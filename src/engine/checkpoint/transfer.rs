//! A byte stream between two ranks. Each block follows its length, and a length of 0 ends it.

use std::io::{self, Write};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::engine::parallel::Group;

/// Writes a stream to rank 0 of a group.
pub struct Sender<'a>(pub &'a Group);

impl Sender<'_> {
    /// Sends one block. An empty block ends the stream.
    pub fn send(&self, block: &[u8]) -> Result<()> {
        for message in [Tensor::from_slice(&[block.len() as i64]), Tensor::from_slice(block)] {
            drop(self.0.send(&message, 0)?.finish()?);
        }
        Ok(())
    }
}

impl Write for Sender<'_> {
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

/// The blocks of another rank's stream.
pub fn receive_blocks(group: &Group, sender: usize) -> impl Iterator<Item = Result<Vec<u8>>> {
    let receive = move |length: i64, kind| {
        group.receive(&Tensor::empty([length], (kind, Device::Cpu)), sender)?.finish()
    };
    let next_block = move || {
        let length = receive(1, Kind::Int64)?.int64_value(&[0]);
        Ok(Vec::try_from(receive(length, Kind::Uint8)?)?)
    };
    std::iter::repeat_with(next_block).take_while(|block| !block.as_ref().is_ok_and(Vec::is_empty))
}
