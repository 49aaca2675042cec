//! Scalars as TensorBoard's event files hold them: `Event` protocol buffers in TFRecord frames.
//! They are encoded by hand, since three small messages do not justify a protobuf compiler.

use crate::profile::stats;
use crate::protocol::Step;

/// TensorBoard finds its files by `tfevents`, and orders them by name.
pub fn file_name(at_ns: u64) -> String {
    format!("events.out.tfevents.{}.dstop", at_ns / 1_000_000_000)
}

/// The record that an event file starts with.
pub fn opening(at_ns: u64) -> Vec<u8> {
    const FILE_VERSION: u8 = 3;
    framed(&[event(at_ns, 0), field(FILE_VERSION, b"brain.Event:2")].concat())
}

pub fn scalars(at_ns: u64, step: &Step) -> Vec<u8> {
    let rate = |count: Option<u64>| stats::ratio(count? as f64 * 1e9, step.time_ns as f64);
    let figures = [
        ("train/loss", step.loss.map(|loss| loss.0)),
        ("train/grad_norm", step.grad_norm.map(|norm| norm.0)),
        ("train/lr", step.lr.map(|lr| lr.0)),
        ("speed/step_ms", Some(step.time_ns as f64 / 1e6)),
        ("speed/tokens_per_s", rate(step.tokens)),
        ("speed/samples_per_s", rate(step.samples)),
    ];
    summary(at_ns, step.step, &figures)
}

pub fn summary(at_ns: u64, step: u64, figures: &[(&str, Option<f64>)]) -> Vec<u8> {
    const SUMMARY: u8 = 5;
    const VALUE: u8 = 1;
    const TAG: u8 = 1;
    const SIMPLE_VALUE: u8 = 2 << 3 | 5;
    let value = |&(tag, figure): &(&str, Option<f64>)| {
        let number = (figure? as f32).to_le_bytes();
        Some(field(VALUE, &[&field(TAG, tag.as_bytes())[..], &[SIMPLE_VALUE], &number].concat()))
    };
    let summary: Vec<u8> = figures.iter().filter_map(value).flatten().collect();
    framed(&[event(at_ns, step), field(SUMMARY, &summary)].concat())
}

fn event(at_ns: u64, step: u64) -> Vec<u8> {
    const WALL_TIME: u8 = 1 << 3 | 1;
    const STEP: u8 = 2 << 3;
    [&[WALL_TIME][..], &(at_ns as f64 / 1e9).to_le_bytes(), &[STEP], &varint(step)].concat()
}

/// Encodes a length-delimited field: a string or a nested message.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2][..], &varint(bytes.len() as u64), bytes].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn framed(message: &[u8]) -> Vec<u8> {
    let check = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
    let length = (message.len() as u64).to_le_bytes();
    [&length[..], &check(&length).to_le_bytes(), message, &check(message).to_le_bytes()].concat()
}
