//! examples/resnet.rs, as a user runs it.

use crate::support::custom::example;
use crate::support::{Sandbox, finish};
use crate::trained::{GRID, flags, flops};

#[test]
fn the_resnet_learns_on_the_grid_with_exact_convolution_flops() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.program(example("resnet"));
    command.args(flags(&format!("--snapshot=end.json --steps=40 train.global_batch=16 train.micro_batch=4 optimizer.lr=0.002 {GRID}")));
    finish(command).ok();
    let snapshot = sandbox.json("end.json");
    let conv = |side: u64, inputs: u64, outputs: u64, kernel: u64| {
        2 * 16 * side * side * inputs * outputs * kernel * kernel
    };
    // The pictures need no gradient.
    assert_eq!(flops(&snapshot, "stem.conv"), [conv(16, 1, 16, 3); 2]);
    let block = conv(8, 16, 32, 3) + conv(8, 32, 32, 3) + conv(8, 16, 32, 1);
    assert_eq!(flops(&snapshot, "blocks.1"), [block, 2 * block]);
    let loss = |steps: std::ops::Range<usize>| {
        steps.map(|step| snapshot["steps"][step]["loss"].as_f64().unwrap()).sum::<f64>()
    };
    assert!(loss(35..40) < 0.7 * loss(0..5), "{} to {}", loss(0..5), loss(35..40));
}
