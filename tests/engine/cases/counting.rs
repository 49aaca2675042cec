//! Models whose FLOPs are known by hand.

use dstop::nn::{Batch, Model, Module};
use dstop::tch::{Device, Kind, Tensor};

use super::{chain, inputs_only, random, regression, rows, square};

pub fn model(case: &str) -> Option<Model> {
    Some(match case {
        "shared" => {
            let shared = square(100);
            let parent = || {
                Module::new("Parent")
                    .child("linear", shared.clone())
                    .forward(|call, x| call.child("linear", x))
            };
            let root = chain([("a", parent()), ("b", parent()), ("c", parent())]);
            regression(root, |positions| inputs_only(vec![rows(&positions, 100)]))
        }
        "operations" => {
            regression(operations(), |positions| inputs_only(vec![rows(&positions, 1)]))
        }
        "tied" | "untied" => vocabulary(case == "tied"),
        "two-linears" => {
            // The expected count includes the gradient of the first layer's input.
            let bias = Module::new("Bias")
                .param("bias", random(&[8]))
                .forward(|call, x| x + call.param("bias"));
            let root = chain([("bias", bias), ("first", square(8)), ("second", square(8))]);
            regression(root, |positions| inputs_only(vec![rows(&positions, 8)]))
        }
        "odd-steps" => {
            let gate =
                Module::new("Gate").child("sometimes", square(8)).forward_many(|call, inputs| {
                    let odd_step = inputs[1].int64_value(&[]) % 2 == 0;
                    let x = call.child("always", &inputs[0]);
                    vec![if odd_step { call.child("sometimes", &x) } else { x }]
                });
            let root = chain([("gate", gate.child("always", square(8)))]);
            regression(root, |positions| {
                inputs_only(vec![rows(&positions, 8), Tensor::from(positions.start as i64)])
            })
        }
        _ => return None,
    })
}

/// Runs one operation on parameters of these shapes.
fn operation(shapes: &[&[i64]], run: fn(&[&Tensor]) -> Tensor) -> Module {
    let count = shapes.len();
    let add = |module: Module, (index, shape): (usize, &&[i64])| module.param(index, random(shape));
    shapes.iter().enumerate().fold(Module::new("Operation"), add).forward(move |call, x| {
        let operands: Vec<_> = (0..count).map(|index| call.param(&index.to_string())).collect();
        x + run(&operands).mean(Kind::Float)
    })
}

fn operations() -> Module {
    const HEADS: &[i64] = &[2, 4, 8, 16];
    const GROUPED: &[i64] = &[2, 2, 8, 16];
    fn fused(t: &[&Tensor]) -> Tensor {
        let grouped = t[0].size() != t[1].size();
        Tensor::scaled_dot_product_attention(
            t[0],
            t[1],
            t[2],
            None::<Tensor>,
            0.0,
            true,
            None,
            grouped,
        )
    }
    let written_out =
        |t: &[&Tensor]| t[0].matmul(&t[1].transpose(2, 3)).softmax(-1, Kind::Float).matmul(t[2]);
    let pair: &[&[i64]] = &[&[4, 8], &[8, 6]];
    chain([
        ("fused", operation(&[HEADS; 3], fused)),
        ("written_out", operation(&[HEADS; 3], written_out)),
        ("grouped", operation(&[HEADS, GROUPED, GROUPED], fused)),
        ("mm", operation(pair, |t| t[0].mm(t[1]))),
        ("matmul", operation(pair, |t| t[0].matmul(t[1]))),
        ("linear", operation(pair, |t| t[0].linear(&t[1].tr(), None::<Tensor>))),
        ("addmm", operation(pair, |t| t[1].get(0).addmm(t[0], t[1]))),
        ("einsum", operation(pair, |t| Tensor::einsum("ij,jk->ik", t, None::<i64>))),
        ("tensordot", operation(pair, |t| t[0].tensordot(t[1], [1], [0]))),
        ("batched", operation(&[&[4, 8], &[5, 8, 6]], |t| t[0].matmul(t[1]))),
        ("vector", operation(&[&[4, 8], &[8]], |t| t[0].matmul(t[1]))),
        ("fourier", operation(&[&[16]], |t| t[0].fft_rfft(None, -1, "backward").abs())),
        (
            "conv",
            operation(&[&[1, 4, 8, 8], &[8, 2, 3, 3]], |t| {
                t[0].conv2d(t[1], None::<Tensor>, [1, 1], [0, 0], [1, 1], 2)
            }),
        ),
        (
            "transposed",
            operation(&[&[1, 4, 8, 8], &[4, 4, 3, 3]], |t| {
                t[0].conv_transpose2d(t[1], None::<Tensor>, [2, 2], [0, 0], [0, 0], 2, [1, 1])
            }),
        ),
    ])
}

/// A language model with a vocabulary of 100 and a width of 16, on 8 tokens a sample.
fn vocabulary(tied: bool) -> Model {
    let table = random(&[100, 16]);
    let head = Module::new("Head")
        .param("weight", if tied { table.clone() } else { random(&[100, 16]) })
        .forward(|call, x| x.linear(call.param("weight"), None::<Tensor>));
    let lookup = Module::new("Lookup")
        .param("weight", table)
        .forward(|call, ids| Tensor::embedding(call.param("weight"), ids, -1, false, false));
    Model::new(chain([("lookup", lookup), ("head", head)]), |positions| {
        let ids = Tensor::arange_start(
            8 * positions.start as i64,
            8 * positions.end as i64,
            (Kind::Int64, Device::Cpu),
        );
        Ok(Batch::new(vec![ids.remainder(100)], vec![(ids * 7).remainder(100)]))
    })
}
