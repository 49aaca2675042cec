//! Four equal layers, `a` to `d`, with one fault planted in `c` or in the data.

use std::thread::sleep;
use std::time::Duration;

use dstop::nn::{Model, Module};
use dstop::tch::{Kind, Tensor};

use super::{FLOAT, chain, inputs_only, regression, rows, square};

/// The sample at which a one-time fault happens.
const BAD_SAMPLE: u64 = 10;
const DELAY: Duration = Duration::from_millis(40);

pub fn model(case: &str) -> Model {
    // Each layer gets the hidden state and the micro-batch's positions.
    let fault: fn(&Tensor, &Tensor) -> Tensor = match case {
        "healthy" | "slow-data" | "bad-data" | "failing-data" => |x, _| x.shallow_clone(),
        "slow-stage" => |x, _| slowly(x, true),
        // With 8 samples a step, the second of two replicas has the last 4.
        "slow-replica" => |x, positions| slowly(x, positions.int64_value(&[0]) % 8 >= 4),
        "memory-hog" => |x, _| {
            x.unsqueeze(0).expand([4096, -1, -1], false).exp().mean_dim(0, false, Kind::Float).log()
        },
        "nan-forward" => |x, positions| x / positions.ne(BAD_SAMPLE as i64).unsqueeze(1),
        // The square root of 0 is finite, but its derivative is not.
        "nan-backward" => {
            |x, positions| x + (x * 0.0 + positions.ne(BAD_SAMPLE as i64).unsqueeze(1)).sqrt()
        }
        "nan-for-ever" => |x, _| x * f64::NAN,
        "bad-shapes" => |x, positions| if is_bad(positions) { x.mm(x) } else { x.shallow_clone() },
        "panic" => |x, positions| {
            if is_bad(positions) { panic!("the planted panic") } else { x.shallow_clone() }
        },
        "out-of-memory" => |x, _| x + Tensor::empty([1 << 50], FLOAT).get(0),
        _ => panic!("there is no case `{case}`"),
    };
    let layer = |fault: fn(&Tensor, &Tensor) -> Tensor| {
        let site =
            Module::new("Site").forward_many(move |_, inputs| vec![fault(&inputs[0], &inputs[1])]);
        Module::new("Layer").child("linear", square(64)).child("site", site).forward_many(
            |call, inputs| {
                let with_positions = |x| vec![x, inputs[1].shallow_clone()];
                let hidden = with_positions(call.child("linear", &inputs[0]).tanh());
                with_positions(call.child_many("site", &hidden).remove(0))
            },
        )
    };
    let sound = || layer(|x, _| x.shallow_clone());
    let case = case.to_owned();
    regression(
        chain([("a", sound()), ("b", sound()), ("c", layer(fault)), ("d", sound())]),
        move |positions| {
            let mut inputs = rows(&positions, 64);
            match (case.as_str(), positions.contains(&BAD_SAMPLE)) {
                ("slow-data", _) => sleep(DELAY),
                ("bad-data", true) => inputs *= f64::NAN,
                ("failing-data", true) => return Err("the planted error".into()),
                _ => {}
            }
            let positions: Vec<_> = positions.map(|position| position as i64).collect();
            inputs_only(vec![inputs, Tensor::from_slice(&positions)])
        },
    )
}

fn is_bad(positions: &Tensor) -> bool {
    positions.eq(BAD_SAMPLE as i64).any().int64_value(&[]) == 1
}

fn slowly(x: &Tensor, slow: bool) -> Tensor {
    if slow {
        sleep(DELAY);
    }
    x.shallow_clone()
}
