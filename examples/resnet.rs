//! A residual convolutional classifier with the whole of dstop: screen, hooks, ZeRO and pipeline.
//!
//!     cargo run --release --example resnet
//!     cargo run --release --example resnet -- --set parallel.pipeline=2
//!     cargo run --release --example resnet -- --set parallel.data=2 --set parallel.zero=3
//!
//! It learns which way the stripes in a noisy picture run.

use std::f32::consts::PI;
use std::ops::Range;
use std::process::ExitCode;

use dstop::nn::{Batch, DataError, Model, Module, conv2d, group_norm, linear};
use dstop::tch::Tensor;

const SIDE: i64 = 16;
const CLASSES: i64 = 8;

fn main() -> ExitCode {
    dstop::train(|| Model::new(resnet(), stripes))
}

/// A module with no forward function calls its children in order, and stages are cut between them.
fn resnet() -> Module {
    let blocks = Module::new("Sequential")
        .child(0, block(16, 16, 1))
        .child(1, block(16, 32, 2))
        .child(2, block(32, 32, 1))
        .child(3, block(32, 64, 2));
    Module::new("ResNet")
        .child("stem", conv_norm(1, 16, 3, 1))
        .child("blocks", blocks)
        .child("head", head(64))
}

fn conv_norm(inputs: i64, outputs: i64, kernel: i64, stride: i64) -> Module {
    Module::new("ConvNorm")
        .child("conv", conv2d(inputs, outputs, kernel, stride))
        .child("norm", group_norm(4, outputs))
        .forward(|call, x| call.child("norm", &call.child("conv", x)))
}

fn block(inputs: i64, outputs: i64, stride: i64) -> Module {
    let shortcut = if (inputs, stride) == (outputs, 1) {
        Module::new("Identity")
    } else {
        conv_norm(inputs, outputs, 1, stride)
    };
    Module::new("Block")
        .child("first", conv_norm(inputs, outputs, 3, stride))
        .child("second", conv_norm(outputs, outputs, 3, 1))
        .child("shortcut", shortcut)
        .forward(|call, x| {
            let branch = call.child("second", &call.child("first", x).relu());
            (branch + call.child("shortcut", x)).relu()
        })
}

fn head(channels: i64) -> Module {
    Module::new("Head")
        .child("classify", linear(channels, CLASSES))
        .forward(|call, x| call.child("classify", &x.adaptive_avg_pool2d([1, 1]).flatten(1, -1)))
}

/// A sample follows from its position alone, so every layout and every resumed run sees the same.
fn stripes(positions: Range<u64>) -> Result<Batch, DataError> {
    let (mut pixels, mut labels) = (Vec::new(), Vec::new());
    for position in positions {
        let mut random = generator(position);
        let class = (random() * CLASSES as f32) as i64;
        let (sin, cos) = (PI * class as f32 / CLASSES as f32).sin_cos();
        let shift = 2.0 * PI * random();
        for pixel in 0..SIDE * SIDE {
            let (x, y) = ((pixel % SIDE) as f32, (pixel / SIDE) as f32);
            pixels.push((x * cos + y * sin + shift).sin() + 4.0 * (random() - 0.5));
        }
        labels.push(class);
    }
    let pictures = Tensor::from_slice(&pixels).view([-1, 1, SIDE, SIDE]);
    Ok(Batch::new(vec![pictures], vec![Tensor::from_slice(&labels)]))
}

/// Numbers from 0 up to 1.
fn generator(seed: u64) -> impl FnMut() -> f32 {
    let mut state = seed;
    move || {
        state = (state ^ state >> 29).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32
    }
}
