//! Small models with known answers or planted faults, on the public API. `CASE` names one.

mod counting;
mod faults;
mod parallel;

use std::ops::Range;
use std::process::ExitCode;

use dstop::nn::{Batch, DataError, Init, Model, Module, Param};
use dstop::tch::{Device, Kind, Tensor};

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);

fn main() -> ExitCode {
    dstop::train(|| {
        let case = std::env::var("CASE").expect("CASE names the model");
        let known = counting::model(&case).or_else(|| parallel::model(&case));
        known.unwrap_or_else(|| faults::model(&case))
    })
}

fn chain<const N: usize>(children: [(&str, Module); N]) -> Module {
    children.into_iter().fold(Module::new("Chain"), |chain, (name, child)| chain.child(name, child))
}

fn random(shape: &[i64]) -> Param {
    Param::new(shape, Init::Uniform(0.4))
}

/// A square linear layer with no bias.
fn square(width: i64) -> Module {
    Module::new("Square")
        .param("weight", random(&[width, width]))
        .forward(|call, x| x.matmul(call.param("weight")))
}

/// A batch with one row for each sample, whose values follow from the sample's position.
fn rows(positions: &Range<u64>, width: i64) -> Tensor {
    let (start, end) = (positions.start as i64 * width, positions.end as i64 * width);
    Tensor::arange_start(start, end, FLOAT).sin().view([-1, width])
}

fn inputs_only(inputs: Vec<Tensor>) -> Result<Batch, DataError> {
    Ok(Batch::new(inputs, Vec::new()))
}

/// A model whose loss is the mean, over the rows of the first output, of their sum of squares.
fn regression(
    root: Module,
    data: impl Fn(Range<u64>) -> Result<Batch, DataError> + 'static,
) -> Model {
    Model::new(root, data).loss(|outputs, _| {
        (outputs[0].square().sum(Kind::Float), Tensor::from(outputs[0].size()[0]))
    })
}
