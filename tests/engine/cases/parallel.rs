//! Models that are easy to get wrong under sharding or a pipeline.

use dstop::nn::{Batch, Init, Model, Module, Param, batch_norm};
use dstop::tch::{Kind, Tensor};

use super::{FLOAT, chain, inputs_only, random, regression, rows, square};

pub fn model(case: &str) -> Option<Model> {
    let eight_wide = |positions| inputs_only(vec![rows(&positions, 8)]);
    let ones = |positions: std::ops::Range<u64>| {
        inputs_only(vec![Tensor::ones([positions.count() as i64, 1], FLOAT)])
    };
    Some(match case {
        "odd-sizes" => regression(chain([("odd", odd_sizes()), ("last", square(8))]), eight_wide),
        "first-step-only" => regression(chain([("layer", first_step_only())]), |positions| {
            inputs_only(vec![rows(&positions, 8), Tensor::from(positions.start as i64)])
        }),
        "unused" => regression(
            chain([("first", square(8).param("spare", random(&[5]))), ("second", square(8))]),
            eight_wide,
        ),
        "weight-as-output" => regression(weight_as_output(), eight_wide),
        "lengths" => {
            regression(chain([("first", square(8)), ("second", square(8))]), |positions| {
                let length = [5, 9, 3][positions.start as usize % 3];
                inputs_only(vec![rows(&positions, 8 * length).view([-1, 8])])
            })
        }
        "batch-norm" => {
            regression(chain([("norm", batch_norm(8)), ("last", square(8))]), eight_wide)
        }
        "label-counts" => label_counts(),
        "scalars" => regression(chain([("a", scalar()), ("b", scalar()), ("c", scalar())]), ones),
        "norms" => {
            let term = |slope: f64| {
                let weight = Param::new(&[1], Init::Constant(1.0));
                Module::new("Term")
                    .param("weight", weight)
                    .forward(move |call, x| x + call.param("weight") * slope)
            };
            Model::new(chain([("three", term(3.0)), ("four", term(4.0))]), ones).loss(
                |outputs, _| (outputs[0].sum(Kind::Float), Tensor::from(outputs[0].size()[0])),
            )
        }
        _ => regression(tuple(case.strip_prefix("tuple-")?.parse().ok()?), eight_wide),
    })
}

fn scalar() -> Module {
    let weight = Param::new(&[0; 0], Init::Constant(1.0));
    Module::new("Scalar").param("weight", weight).forward(|call, x| x * call.param("weight"))
}

fn odd_sizes() -> Module {
    let add = |module: Module, size: i64| module.param(size, random(&[size]));
    [8, 0, 1, 7].into_iter().fold(Module::new("OddSizes"), add).forward(|call, x| {
        x * call.param("8") + Tensor::cat(&[call.param("0"), call.param("1"), call.param("7")], 0)
    })
}

/// `once` gets a gradient from the run's very first micro-batch, and so on one rank only.
fn first_step_only() -> Module {
    Module::new("FirstStepOnly")
        .param("always", random(&[8]))
        .param("once", random(&[8]))
        .forward_many(|call, inputs| {
            let x = &inputs[0] * call.param("always");
            vec![if inputs[1].int64_value(&[]) == 0 { x + call.param("once") } else { x }]
        })
}

/// The first layer returns a view of its weight, which ZeRO-3 then frees.
fn weight_as_output() -> Module {
    let give = Module::new("Give").param("weight", random(&[8])).forward_many(|call, inputs| {
        vec![inputs[0].shallow_clone(), call.param("weight").view([1, 8])]
    });
    let take = Module::new("Take").forward_many(|_, inputs| vec![&inputs[0] * &inputs[1]]);
    chain([("give", give), ("take", take), ("last", square(8))])
}

/// The boundary carries, rotated by `turn`: hidden state, a mask, positions, a constant, and a
/// tensor that wants a gradient and gets none.
fn tuple(turn: usize) -> Module {
    let make = Module::new("Make").child("linear", square(8)).forward_many(move |call, inputs| {
        let (x, hidden) = (&inputs[0], call.child("linear", &inputs[0]));
        let mut slots = vec![hidden.tanh(), x.gt(0.0), x.argsort(1, false), x.cos(), hidden * 2.0];
        slots.rotate_left(turn);
        slots
    });
    let pass_on = Module::new("PassOn")
        .forward_many(|_, inputs| inputs.iter().map(Tensor::shallow_clone).collect());
    let spend =
        Module::new("Spend").child("linear", square(8)).forward_many(move |call, inputs| {
            let mut slots: Vec<_> = inputs.iter().collect();
            slots.rotate_right(turn);
            vec![call.child(
                "linear",
                &(slots[0].masked_fill(slots[1], 0.5).gather(1, slots[2], false) + slots[3]),
            )]
        });
    chain([("make", make), ("pass_on", pass_on), ("spend", spend)])
}

/// Three micro-batches of one sample: 1 label at loss 4, 7 at loss 1, and none.
fn label_counts() -> Model {
    Model::new(chain([("a", scalar()), ("b", scalar())]), |positions| {
        let (value, labels) = [(2.0, 1), (1.0, 7), (100.0, 0)][positions.start as usize % 3];
        Ok(Batch::new(
            vec![Tensor::full([8], value, FLOAT)],
            vec![Tensor::arange(8, FLOAT).lt(labels)],
        ))
    })
    .loss(|outputs, labels| {
        ((outputs[0].square() * &labels[0]).sum(Kind::Float), labels[0].sum(Kind::Int64))
    })
}
