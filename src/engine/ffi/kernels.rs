//! dstop's own CPU kernels, which take the place of libtorch's slowest. See cpp/kernels.h.

use anyhow::Result;

use super::{Error, check};

unsafe extern "C" {
    fn dstop_use_fast_kernels() -> Error;
}

/// Installs the kernels. Does nothing on a processor that cannot run them.
pub fn install() -> Result<()> {
    // SAFETY: the dispatcher locks itself.
    unsafe { check(dstop_use_fast_kernels()) }
}

/// The kernels take only fp32, so the same call in fp64 gives libtorch's result to compare with.
#[cfg(test)]
mod tests {
    use std::sync::Once;

    use tch::{Device, Kind, Tensor};

    const FLOATS: (Kind, Device) = (Kind::Float, Device::Cpu);

    fn install() {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| super::install().unwrap());
    }

    #[test]
    fn gelu_agrees_with_libtorch() {
        install();
        let spread = Tensor::linspace(-12.0, 12.0, 100_003, FLOATS);
        let x = Tensor::cat(&[spread, Tensor::from_slice(&[0.0, 1e-30, 1e9, -1e9, f32::NAN])], 0);
        let both = |x: &Tensor| [x.gelu("tanh"), x.gelu_backward(&x.cos(), "tanh")];
        for (fast, exact) in both(&x).iter().zip(both(&x.to_kind(Kind::Double))) {
            assert!(fast.to_kind(Kind::Double).allclose(&exact, 1e-6, 3e-7, true));
        }
    }

    /// Of `[batch, tokens, 4 query heads + the keys' + the values', width]`: the result, its
    /// logarithms of sums, and the gradient.
    fn attention(joined: &Tensor, causal: bool, scale: Option<f64>) -> [Tensor; 3] {
        let joined = joined.detach().set_requires_grad(true);
        let shared = (joined.size()[2] - 4) / 2;
        let parts = joined.transpose(1, 2).split_with_sizes([4, shared, shared], 1);
        let (mixed, log_sums) = Tensor::internal_scaled_dot_product_flash_attention_for_cpu(
            &parts[0],
            &parts[1],
            &parts[2],
            0.0,
            causal,
            None::<Tensor>,
            scale,
        );
        (&mixed * parts[0].detach().cos()).sum(None).backward();
        [mixed.detach(), log_sums, joined.grad()]
    }

    #[test]
    fn attention_agrees_with_libtorch() {
        install();
        // Tokens, heads of keys, width, causal, scale. The last two are handed back to libtorch.
        for case @ (tokens, shared, width, causal, scale) in [
            (1, 4, 16, true, None),
            (7, 1, 16, true, None),
            (16, 2, 48, true, Some(0.1)),
            (41, 2, 32, true, Some(3.0)),
            (300, 4, 64, true, None),
            (20, 4, 24, true, None),
            (20, 4, 16, false, None),
        ] {
            let joined = Tensor::randn([3, tokens, 4 + 2 * shared, width], FLOATS);
            let exact = attention(&joined.to_kind(Kind::Double), causal, scale);
            for (fast, exact) in attention(&joined, causal, scale).iter().zip(exact) {
                let error = ((fast - &exact).abs().max() / exact.abs().max()).double_value(&[]);
                assert!(error < 3e-5, "{case:?} is off by {error}");
            }
        }
    }

    #[test]
    fn attention_passes_a_bad_key_to_the_tokens_that_see_it() {
        install();
        let joined = Tensor::randn([1, 40, 6, 16], FLOATS);
        let _ = joined.get(0).get(21).get(4).get(3).fill_(f64::NAN);
        let [mixed, ..] = attention(&joined, true, None);
        let bad = mixed.isnan().any_dims([0, 1, 3].as_slice(), false);
        assert!(bad.equal(&Tensor::arange(40, FLOATS).ge(21)));
    }
}
