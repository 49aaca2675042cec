//! The built-in models' operations on real tensors.

use tch::{Device, Kind, Reduction, Tensor};

use super::Value::{self, Real};
use super::{Activation, Attention, Call, Mode, Ops, RotaryTable, rows_per_chunk};
use crate::engine::ffi::autograd::affine;

impl Ops for Call<'_> {
    fn call_many(&self, child: &str, inputs: &[Value]) -> Vec<Value> {
        let inputs: Vec<_> = inputs.iter().map(|it| it.real().shallow_clone()).collect();
        self.child_many(child, &inputs).into_iter().map(Real).collect()
    }

    fn call(&self, child: &str, input: &Value) -> Value {
        Real(self.child(child, input.real()))
    }

    fn embedding(&self, ids: &Value, padding: Option<i64>) -> Value {
        let table = self.param("weight");
        Real(Tensor::embedding(table, ids.real(), padding.unwrap_or(-1), false, false))
    }

    fn positions(&self, ids: &Value) -> Value {
        Real(self.count_tokens(ids.real().size()[1], (Kind::Int64, ids.real().device())))
    }

    fn linear(&self, x: &Value, transposed: bool) -> Value {
        Real(affine(x.real(), self.param("weight"), self.own("bias"), transposed))
    }

    fn layer_norm(&self, x: &Value, eps: f64) -> Value {
        let weight = self.param("weight");
        Real(x.real().layer_norm(weight.size(), Some(weight), self.own("bias"), eps, true))
    }

    fn rms_norm(&self, x: &Value, eps: f64, from_one: bool) -> Value {
        let (x, weight) = (x.real(), self.param("weight"));
        if !from_one {
            return Real(x.rms_norm(weight.size(), Some(weight), eps));
        }
        let gain = weight.to_kind(Kind::Float) + 1.0;
        Real(x.to_kind(Kind::Float).rms_norm(weight.size(), Some(gain), eps).to_kind(x.kind()))
    }

    fn activation(&self, x: &Value, kind: Activation) -> Value {
        Real(match kind {
            Activation::Gelu => x.real().gelu("none"),
            Activation::GeluTanh => x.real().gelu("tanh"),
            Activation::Relu => x.real().relu(),
            Activation::Silu => x.real().silu(),
        })
    }

    fn dropout(&self, x: &Value, rate: f64) -> Value {
        Real(x.real().dropout(rate, self.trains()))
    }

    fn add(&self, first: &Value, second: &Value) -> Value {
        Real(first.real() + second.real())
    }

    fn add_to(&self, sum: Value, term: &Value) -> Value {
        Real(sum.into_real().g_add_(term.real()))
    }

    fn multiply(&self, first: &Value, second: &Value) -> Value {
        Real(first.real() * second.real())
    }

    fn scale(&self, x: &Value, factor: f64) -> Value {
        Real(x.real() * factor)
    }

    fn soft_cap(&self, x: &Value, cap: f64) -> Value {
        Real((x.real() / cap).tanh() * cap)
    }

    fn heads(&self, x: &Value, head_width: i64, parts: i64) -> Vec<Value> {
        let all = x.real().unflatten(-1, [-1, head_width]);
        let parts = if parts > 1 { all.split(all.size()[2] / parts, 2) } else { vec![all] };
        parts.iter().map(|part| Real(part.transpose(1, 2))).collect()
    }

    fn angles(&self, hidden: &Value, table: &RotaryTable) -> [Value; 2] {
        let x = hidden.real();
        let upload = || Tensor::from_slice(&table.frequencies.repeat(2)).to_device(x.device());
        let positions = self.count_tokens(x.size()[1], (Kind::Float, x.device()));
        let angles = positions.unsqueeze(1) * table.on_device.get_or_init(upload);
        [angles.cos(), angles.sin()].map(|part| Real((part * table.factor).to_kind(x.kind())))
    }

    fn rotate(&self, heads: &Value, cos: &Value, sin: &Value) -> Value {
        let halves = heads.real().chunk(2, -1);
        let swapped = Tensor::cat(&[&halves[1].neg(), &halves[0]], -1);
        Real((heads.real() * cos.real()).addcmul(&swapped, sin.real()))
    }

    fn attend(&self, heads: [&Value; 3], mut attention: Attention) -> Value {
        let [query, key, value] = heads.map(|it| it.real().shallow_clone());
        let (key, value) = self.with_past(key, value);
        attention.dropout *= f64::from(self.trains());
        let lengths = self.pass().lengths;
        if lengths.len() < 2 {
            return Real(attend_within([query, key, value], attention));
        }
        // A call for each sequence does no work on the pairs of tokens that a mask would hide.
        let parts = [query, key, value].map(|heads| heads.split_with_sizes(lengths, 2));
        let one = |index: usize| parts.each_ref().map(|part| part[index].shallow_clone());
        let mixed: Vec<_> =
            (0..lengths.len()).map(|it| attend_within(one(it), attention)).collect();
        Real(Tensor::cat(&mixed, 1))
    }

    fn scored(&self, hidden: &Value) -> Value {
        match (self.pass().mode, self.pass().labels) {
            (Mode::Generating(_), _) => Real(hidden.real().select(1, -1)),
            (_, [_, labelled]) => Real(hidden.real().index_select(1, labelled)),
            _ => hidden.clone(),
        }
    }

    fn loss(&self, scored: &Value, vocab: i64, logits: &dyn Fn(&Value) -> Value) -> Value {
        let Some(labels) = self.pass().labels.first() else { return logits(scored) };
        let sum = |hidden: &Value, labels: &Tensor| {
            let logits = logits(hidden).real().flatten(0, -2).to_kind(Kind::Float);
            logits.cross_entropy_loss::<Tensor>(labels, None, Reduction::Sum, -100, 0.0)
        };
        let (labels, rows) =
            (labels.flatten(0, -1), rows_per_chunk(vocab, labels.device().is_cuda()));
        if labels.numel() as i64 <= rows {
            return Real(sum(scored, &labels));
        }
        let chunks = scored.real().flatten(0, -2).split(rows, 0).into_iter().map(Real);
        let sums: Vec<_> = chunks.zip(labels.split(rows, 0)).map(|it| sum(&it.0, &it.1)).collect();
        Real(Tensor::stack(&sums, 0).sum(Kind::Float))
    }
}

impl Call<'_> {
    fn trains(&self) -> bool {
        matches!(self.pass().mode, Mode::Training | Mode::Recomputing)
    }

    /// The positions of a row of `tokens` tokens. Each packed sequence counts from 0.
    fn count_tokens(&self, tokens: i64, options: (Kind, Device)) -> Tensor {
        match self.pass().lengths {
            [] | [_] => Tensor::arange_start(self.offset(), self.offset() + tokens, options),
            all => {
                Tensor::cat(&Vec::from_iter(all.iter().map(|&it| Tensor::arange(it, options))), 0)
            }
        }
    }
}

/// Attends within whole rows. There are as many queries as keys, or one that follows them all.
fn attend_within([query, mut key, mut value]: [Tensor; 3], attention: Attention) -> Tensor {
    let (queries, keys, mut mask) = (query.size()[2], key.size()[2], None);
    match attention.window.filter(|&window| window < keys) {
        Some(window) if queries < keys => {
            [key, value] = [key, value].map(|heads| heads.narrow(2, keys - window, window));
        }
        Some(window) => {
            let all = Tensor::ones([keys, keys], (Kind::Bool, query.device()));
            mask = Some(all.tril(0).triu(1 - window));
        }
        None => {}
    }
    let groups = query.size()[1] / key.size()[1];
    // On CUDA only flash attention takes grouped heads, and it takes neither fp32 nor a mask.
    let is_flash = query.kind() != Kind::Float && mask.is_none();
    let repeats = groups > 1 && query.device().is_cuda() && !is_flash;
    let [key, value] = [key, value].map(|heads| match repeats {
        true => heads.unsqueeze(2).expand([-1, -1, groups, -1, -1], false).flatten(1, 2),
        false => heads,
    });
    let (is_causal, is_grouped) = (queries == keys && mask.is_none(), groups > 1 && !repeats);
    let Attention { dropout, scale, .. } = attention;
    let mixed = Tensor::scaled_dot_product_attention(
        &query, &key, &value, mask, dropout, is_causal, scale, is_grouped,
    );
    mixed.transpose(1, 2).flatten(2, 3)
}
