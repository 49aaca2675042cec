//! Common modules, with PyTorch's parameter names, shapes and first values.

use tch::{Kind, Tensor};

use super::{Init, Module, Param};

pub fn linear(inputs: i64, outputs: i64) -> Module {
    let init = by_fan_in(inputs);
    Module::new("Linear")
        .param("weight", Param::new(&[outputs, inputs], init))
        .param("bias", Param::new(&[outputs], init))
        .forward(|call, x| x.linear(call.param("weight"), Some(call.param("bias"))))
}

/// With a square kernel, padding of half the kernel, and no bias.
pub fn conv2d(inputs: i64, outputs: i64, kernel: i64, stride: i64) -> Module {
    let init = by_fan_in(inputs * kernel * kernel);
    Module::new("Conv2d")
        .param("weight", Param::new(&[outputs, inputs, kernel, kernel], init))
        .forward(move |call, x| {
            x.conv2d(call.param("weight"), None::<Tensor>, [stride; 2], [kernel / 2; 2], [1, 1], 1)
        })
}

pub fn group_norm(groups: i64, channels: i64) -> Module {
    Module::new("GroupNorm")
        .param("weight", Param::new(&[channels], Init::Constant(1.0)))
        .param("bias", Param::new(&[channels], Init::Constant(0.0)))
        .forward(move |call, x| {
            x.group_norm(groups, Some(call.param("weight")), Some(call.param("bias")), 1e-5, true)
        })
}

/// Normalises each channel over the micro-batch, and keeps running statistics for the export.
pub fn batch_norm(channels: i64) -> Module {
    let filled = |value| Param::new(&[channels], Init::Constant(value));
    Module::new("BatchNorm")
        .param("weight", filled(1.0))
        .param("bias", filled(0.0))
        .buffer("running_mean", filled(0.0))
        .buffer("running_var", filled(1.0))
        .forward(|call, x| {
            let [weight, bias] = ["weight", "bias"].map(|it| call.param(it).to_kind(Kind::Float));
            let [mean, variance] = ["running_mean", "running_var"].map(|it| call.buffer(it));
            x.batch_norm(
                Some(weight),
                Some(bias),
                Some(mean),
                Some(variance),
                true,
                0.1,
                1e-5,
                true,
            )
        })
}

fn by_fan_in(fan_in: i64) -> Init {
    Init::Uniform((fan_in.max(1) as f64).sqrt().recip())
}
