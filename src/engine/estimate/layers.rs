//! Dry runs of the built-in models. They repeat the operations of `models`, each with what libtorch
//! allocates and saves for it. Tests against real runs keep the two in step.

use crate::config::{Config, Precision};
use crate::engine::data::{Activation, Family, Gpt2, Llama, ModelSpec};
use crate::engine::partition::Partition;
use crate::plan::cost::{DryRun, LayerCost, Tensor};
use crate::plan::shards::ShardPlan;

const FP32: f64 = 4.0;

pub struct Costs {
    pub layers: Vec<LayerCost>,
    /// Bytes that go through every stage beside the hidden state: rotary cosines and sines.
    pub rotary_bytes: f64,
}

pub fn element_bytes(config: &Config) -> f64 {
    if config.train.precision == Precision::Bf16 { 2.0 } else { FP32 }
}

/// The cost of each layer. Without a `spec` the model is a custom one, and its costs are left at 0.
pub fn costs(
    spec: Option<&ModelSpec>,
    partition: &Partition,
    plan: &ShardPlan,
    config: &Config,
    gpu: bool,
) -> Costs {
    let count = partition.layers.len();
    let Some((spec, data)) = spec.zip(config.data.as_ref()) else {
        return Costs { layers: vec![LayerCost::default(); count], rotary_bytes: 0.0 };
    };
    let (seq_len, element) = (f64::from(data.seq_len), element_bytes(config));
    let tokens = f64::from(config.train.micro_batch) * seq_len;
    let first_backward = partition.first_backward_layer(plan);
    let cost = |index: usize| {
        let run = &DryRun::default();
        let uses = &partition.layers[index].uses;
        let layer = Layer { run, partition, plan, uses, spec, tokens, seq_len, element, gpu };
        let x = run.input(layer.rows(spec.width), index > first_backward);
        run.finish(match &spec.family {
            _ if index + 1 == count => layer.head(&x),
            Family::Gpt2(gpt2) if index == 0 => layer.gpt2_embedding(gpt2),
            Family::Gpt2(gpt2) => layer.gpt2_block(gpt2, &x),
            Family::Llama(_) if index == 0 => run.apply(x.bytes, &[], layer.trained(uses[0])),
            Family::Llama(llama) => layer.llama_block(llama, &x),
        })
    };
    let angles = 2.0 * seq_len * spec.head_width as f64 * element;
    let rotary_bytes = if matches!(spec.family, Family::Llama(_)) { angles } else { 0.0 };
    Costs { layers: (0..count).map(cost).collect(), rotary_bytes }
}

struct Layer<'a> {
    run: &'a DryRun,
    partition: &'a Partition,
    plan: &'a ShardPlan,
    uses: &'a [usize],
    spec: &'a ModelSpec,
    tokens: f64,
    seq_len: f64,
    element: f64,
    gpu: bool,
}

impl Layer<'_> {
    fn gpt2_embedding(&self, gpt2: &Gpt2) -> Tensor {
        let hidden = self.rows(self.spec.width);
        let words = self.run.apply(hidden, &[], self.trained(self.uses[0]));
        let places = hidden * self.seq_len / self.tokens;
        let places = self.run.apply(places, &[], self.trained(self.uses[1]));
        self.dropout(self.run.add(&words, &places), gpt2.embedding_dropout)
    }

    fn gpt2_block(&self, gpt2: &Gpt2, x: &Tensor) -> Tensor {
        let (run, width, rate) = (self.run, self.spec.width, gpt2.residual_dropout);
        let x = {
            let normed = self.norm(self.part("ln_1"), x);
            let parts = self.linear(self.part("attn.c_attn"), &normed, 3 * width);
            let mixed = self.attention([(); 3].map(|()| run.view(x.bytes, &parts)));
            run.add(x, &self.dropout(self.linear(self.part("attn.c_proj"), &mixed, width), rate))
        };
        let normed = self.norm(self.part("ln_2"), &x);
        let hidden =
            self.activation(self.linear(self.part("mlp.c_fc"), &normed, self.spec.mlp_width));
        run.add(&x, &self.dropout(self.linear(self.part("mlp.c_proj"), &hidden, width), rate))
    }

    fn llama_block(&self, llama: &Llama, x: &Tensor) -> Tensor {
        let (run, spec) = (self.run, self.spec);
        let normed = self.norm(self.part("input_layernorm"), x);
        let heads = |name, count| self.linear(self.part(name), &normed, count * spec.head_width);
        let rotated = |x: Tensor| {
            let [scaled, swapped] = [(); 2].map(|()| run.apply(x.bytes, &[&x], 0.0));
            run.apply(x.bytes, &[&scaled, &swapped], 0.0)
        };
        let mixed = self.attention([
            rotated(heads("self_attn.q_proj", spec.heads)),
            rotated(heads("self_attn.k_proj", llama.kv_heads)),
            heads("self_attn.v_proj", llama.kv_heads),
        ]);
        let x = run.add(x, &self.linear(self.part("self_attn.o_proj"), &mixed, spec.width));
        drop(mixed);
        let normed = self.norm(self.part("post_attention_layernorm"), &x);
        let gate =
            self.activation(self.linear(self.part("mlp.gate_proj"), &normed, spec.mlp_width));
        let up = self.linear(self.part("mlp.up_proj"), &normed, spec.mlp_width);
        let hidden = self.product(gate.bytes, gate, up);
        run.add(&x, &self.linear(self.part("mlp.down_proj"), &hidden, spec.width))
    }

    /// The last layer: the final norm, the language-model head and the loss.
    fn head(&self, x: &Tensor) -> Tensor {
        let logits = self.linear(self.uses[1], &self.norm(self.uses[0], x), self.spec.vocab);
        let log_shares = self.softmax(self.cast(&logits, self.element, FP32));
        self.run.apply(FP32, &[&log_shares], 0.0)
    }

    fn rows(&self, width: i64) -> f64 {
        self.tokens * width as f64 * self.element
    }

    fn part(&self, path: &str) -> usize {
        self.partition.tree.find(self.uses[0], path).expect("a built-in block has this module")
    }

    /// The bytes of a module's gradients.
    fn trained(&self, node: usize) -> f64 {
        let entries =
            self.partition.tree.nodes[node].parameters.iter().map(|&id| &self.plan.entries[id]);
        entries.filter(|it| it.trainable).map(|it| it.elements as f64 * self.element).sum()
    }

    fn linear(&self, node: usize, x: &Tensor, outputs: i64) -> Tensor {
        let weight = &self.plan.entries[self.partition.tree.nodes[node].parameters[0]];
        let y = self.run.apply(self.rows(outputs), &[x], self.trained(node));
        self.run.save(&y, weight.trainable.then_some(x).as_slice());
        let multiply_adds = self.tokens as u128 * u128::from(weight.elements);
        self.run.count(multiply_adds, [x.needs_gradient(), weight.trainable]);
        y
    }

    fn norm(&self, node: usize, x: &Tensor) -> Tensor {
        let (run, trained) = (self.run, self.trained(node));
        if self.gpu || matches!(self.spec.family, Family::Gpt2(_)) {
            let y = run.apply(x.bytes, &[x], trained);
            run.save(&y, &[x, &run.apply(2.0 * self.tokens * FP32, &[], 0.0)]);
            return y;
        }
        // On the CPU an RMS norm is made of plain operations, in fp32.
        let wide = self.cast(x, self.element, FP32);
        let scale = run.apply(self.tokens * FP32, &[&run.apply(wide.bytes, &[&wide], 0.0)], 0.0);
        run.save(&scale, &[&wide]);
        let normed = self.product(wide.bytes, wide, scale);
        let y = run.apply(normed.bytes, &[&normed], trained);
        run.save(&y, (trained > 0.0).then_some(&normed).as_slice());
        self.cast(&y, FP32, self.element)
    }

    fn activation(&self, x: Tensor) -> Tensor {
        let y = self.run.apply(x.bytes, &[&x], 0.0);
        self.run.save(&y, &[if self.spec.activation == Activation::Relu { &y } else { &x }]);
        y
    }

    fn dropout(&self, x: Tensor, rate: f64) -> Tensor {
        if rate == 0.0 {
            return x;
        }
        let mask = if self.gpu { x.bytes / self.element } else { x.bytes };
        self.product(x.bytes, x, self.run.apply(mask, &[], 0.0))
    }

    fn attention(&self, [query, key, value]: [Tensor; 3]) -> Tensor {
        let (run, spec, rate) = (self.run, self.spec, self.spec.attention_dropout);
        let multiply_adds =
            self.tokens as u128 * self.seq_len as u128 * (spec.heads * spec.head_width) as u128;
        // In fp32 on a GPU, the model repeats grouped keys and values for every head.
        let repeats = self.gpu && key.bytes < query.bytes && self.element == FP32;
        let [key, value] =
            [key, value].map(|it| if repeats { run.apply(query.bytes, &[&it], 0.0) } else { it });
        // The CPU's fused kernel has no dropout.
        if self.gpu || rate == 0.0 {
            let mixed = run.apply(query.bytes, &[&query, &key, &value], 0.0);
            let sums = run.apply(self.tokens * spec.heads as f64 * FP32, &[], 0.0);
            run.save(&mixed, &[&query, &key, &value, &mixed, &sums]);
            run.count(2 * multiply_adds, [mixed.needs_gradient(); 2]);
            return mixed;
        }
        // The unfused fallback works in fp32, on copies that have every head.
        let wide = query.bytes / self.element * FP32;
        let [queries, keys, values] = [&query, &key, &value].map(|it| run.apply(wide, &[it], 0.0));
        let matrix_product = |bytes, left: Tensor, right: Tensor| {
            run.count(multiply_adds, [left.needs_gradient(), right.needs_gradient()]);
            self.product(bytes, left, right)
        };
        let scores =
            matrix_product(self.tokens * self.seq_len * spec.heads as f64 * FP32, queries, keys);
        let mixed = matrix_product(wide, self.dropout(self.softmax(scores), rate), values);
        run.apply(query.bytes, &[&mixed], 0.0)
    }

    fn softmax(&self, x: Tensor) -> Tensor {
        let y = self.run.apply(x.bytes, &[&x], 0.0);
        self.run.save(&y, &[&y]);
        y
    }

    /// A product, which saves each factor if the other factor needs a gradient.
    fn product(&self, bytes: f64, left: Tensor, right: Tensor) -> Tensor {
        let y = self.run.apply(bytes, &[&left, &right], 0.0);
        for (factor, other) in [(&left, &right), (&right, &left)] {
            self.run.save(&y, factor.needs_gradient().then_some(other).as_slice());
        }
        y
    }

    fn cast(&self, x: &Tensor, from: f64, to: f64) -> Tensor {
        if from == to { x.clone() } else { self.run.apply(x.bytes / from * to, &[x], 0.0) }
    }
}
