//! The built-in models' operations on sizes alone: what libtorch allocates, saves and computes for
//! each. Tests against real runs keep them true.

use crate::engine::data::ChatSizes;
use crate::engine::nn::Value::{self, Dry};
use crate::engine::nn::{Activation, Attention, Ops, RotaryTable, rows_per_chunk};
use crate::engine::partition::Partition;
use crate::plan::cost::{DryRun, Tensor};
use crate::plan::shards::ShardPlan;

const FP32: f64 = 4.0;

#[derive(Clone, Copy)]
pub struct MicroBatch {
    pub tokens: f64,
    /// The tokens of one row. Chats are all packed into one.
    row: f64,
    /// The pairs of a query and a key: the sum of the squares of the sequences' lengths.
    pairs: f64,
    labels: f64,
    is_packed: bool,
}

impl MicroBatch {
    pub fn of_text(samples: u32, seq_len: u32) -> Self {
        let (row, tokens) = (f64::from(seq_len), f64::from(samples) * f64::from(seq_len));
        Self { tokens, row, pairs: tokens * row, labels: tokens, is_packed: false }
    }

    /// Chats of the mean size. With `has_longest`, one of them is the corpus's longest instead.
    pub fn of_chats(samples: u32, sizes: &ChatSizes, has_longest: bool) -> Self {
        let share = f64::from(samples - u32::from(has_longest)) / sizes.chats as f64;
        let [longest, most_labels] =
            [sizes.longest, sizes.most_labels].map(|it| if has_longest { it as f64 } else { 0.0 });
        let tokens = (share * sizes.tokens as f64 + longest).round().max(1.0);
        let pairs = (share * sizes.pairs + longest * longest).round();
        let labels = (share * sizes.labels as f64 + most_labels).round();
        Self { tokens, row: tokens, pairs, labels, is_packed: true }
    }
}

pub struct DryPass<'a> {
    pub run: &'a DryRun,
    pub partition: &'a Partition,
    pub plan: &'a ShardPlan,
    pub batch: MicroBatch,
    /// The bytes of an element in the run's precision.
    pub element: f64,
    pub gpu: bool,
}

pub struct DryCall<'a> {
    pub pass: &'a DryPass<'a>,
    pub node: usize,
}

impl Ops for DryCall<'_> {
    fn call_many(&self, child: &str, inputs: &[Value]) -> Vec<Value> {
        let partition = self.pass.partition;
        let node = partition.tree.find(self.node, child).expect("a built-in model has this module");
        partition.definition_of(node)(&DryCall { pass: self.pass, node }, inputs)
    }

    fn embedding(&self, ids: &Value, _padding: Option<i64>) -> Value {
        let bytes = ids.dry().bytes / 8.0 * self.weight_shape()[1] as f64 * self.pass.element;
        Dry(self.pass.run.apply(bytes, &[], self.trained()))
    }

    fn positions(&self, _ids: &Value) -> Value {
        Dry(self.pass.run.apply(self.pass.batch.row * 8.0, &[], 0.0))
    }

    fn linear(&self, x: &Value, transposed: bool) -> Value {
        let (DryPass { run, plan, element, .. }, x, shape) =
            (self.pass, x.dry(), self.weight_shape());
        let [inputs, outputs] = [transposed, !transposed].map(|it| shape[usize::from(it)] as f64);
        let (weight, rows) = (&plan.entries[self.parameters()[0]], x.bytes / element / inputs);
        let y = run.apply(rows * outputs * element, &[x], self.trained());
        run.save(&y, weight.trainable.then_some(x).as_slice());
        let multiply_adds = rows.round() as u128 * u128::from(weight.elements);
        run.count(multiply_adds, [x.needs_gradient(), weight.trainable]);
        Dry(y)
    }

    fn layer_norm(&self, x: &Value, _eps: f64) -> Value {
        Dry(self.fused_norm(x.dry(), self.pass.element))
    }

    fn rms_norm(&self, x: &Value, _eps: f64, from_one: bool) -> Value {
        let (DryPass { run, element, gpu, .. }, trained) = (self.pass, self.trained());
        if *gpu && !from_one {
            return Dry(self.fused_norm(x.dry(), *element));
        }
        let wide = self.cast(x.dry(), *element, FP32);
        if *gpu {
            return Dry(self.cast(&self.fused_norm(&wide, FP32), FP32, *element));
        }
        // On the CPU an RMS norm is made of plain operations, in fp32.
        let sums = wide.bytes / self.weight_shape()[0] as f64;
        let scale = run.apply(sums, &[&run.apply(wide.bytes, &[&wide], 0.0)], 0.0);
        run.save(&scale, &[&wide]);
        let normed = self.product(wide.bytes, &wide, &scale);
        let y = run.apply(normed.bytes, &[&normed], trained);
        run.save(&y, (trained > 0.0).then_some(&normed).as_slice());
        Dry(self.cast(&y, FP32, *element))
    }

    fn activation(&self, x: &Value, kind: Activation) -> Value {
        let y = self.like(x.dry());
        self.pass.run.save(&y, &[if kind == Activation::Relu { &y } else { x.dry() }]);
        Dry(y)
    }

    fn dropout(&self, x: &Value, rate: f64) -> Value {
        Dry(self.dropped(x.dry(), rate))
    }

    fn add(&self, first: &Value, second: &Value) -> Value {
        Dry(self.pass.run.add(first.dry(), second.dry()))
    }

    fn add_to(&self, sum: Value, term: &Value) -> Value {
        Dry(self.pass.run.add_in_place(sum.dry(), term.dry()))
    }

    fn multiply(&self, first: &Value, second: &Value) -> Value {
        Dry(self.product(first.dry().bytes, first.dry(), second.dry()))
    }

    fn scale(&self, x: &Value, _factor: f64) -> Value {
        Dry(self.like(x.dry()))
    }

    fn soft_cap(&self, x: &Value, _cap: f64) -> Value {
        Dry(self.like(&self.saving_its_result(&self.like(x.dry()))))
    }

    fn heads(&self, x: &Value, _head_width: i64, parts: i64) -> Vec<Value> {
        let part = |_| Dry(self.pass.run.view(x.dry().bytes / parts as f64, x.dry()));
        if parts > 1 { (0..parts).map(part).collect() } else { vec![x.clone()] }
    }

    fn angles(&self, _hidden: &Value, table: &RotaryTable) -> [Value; 2] {
        let bytes = self.pass.batch.row * 2.0 * table.frequencies.len() as f64 * self.pass.element;
        [(); 2].map(|()| Dry(self.pass.run.apply(bytes, &[], 0.0)))
    }

    fn rotate(&self, heads: &Value, _cos: &Value, _sin: &Value) -> Value {
        let [scaled, swapped] = [(); 2].map(|()| self.like(heads.dry()));
        Dry(self.pass.run.apply(scaled.bytes, &[&scaled, &swapped], 0.0))
    }

    fn attend(&self, heads: [&Value; 3], attention: Attention) -> Value {
        let (DryPass { run, batch, element, gpu, .. }, [query, key, value]) =
            (self.pass, heads.map(Value::dry));
        let width = (query.bytes / element / batch.tokens).round();
        let (multiply_adds, heads) =
            (batch.pairs as u128 * width as u128, width / attention.head_width as f64);
        let is_masked = attention.window.is_some_and(|it| (it as f64) < batch.pairs / batch.tokens);
        let repeats = *gpu && key.bytes < query.bytes && (*element == FP32 || is_masked);
        let repeated =
            |it: &Tensor| if repeats { run.apply(query.bytes, &[it], 0.0) } else { it.clone() };
        let [key, value] = [key, value].map(repeated);
        // The CPU's fused kernel has no dropout.
        if *gpu || attention.dropout == 0.0 {
            let mixed = run.apply(query.bytes, &[query, &key, &value], 0.0);
            let mask =
                if is_masked { batch.pairs * batch.row / batch.tokens * element } else { 0.0 };
            let sums_and_mask = run.apply(batch.tokens * heads * FP32 + mask, &[], 0.0);
            run.save(&mixed, &[query, &key, &value, &mixed, &sums_and_mask]);
            run.count(2 * multiply_adds, [mixed.needs_gradient(); 2]);
            // The results of packed sequences are copied into one row.
            let has_several = batch.is_packed && batch.pairs < batch.tokens * batch.tokens;
            return Dry(if has_several { self.like(&mixed) } else { mixed });
        }
        // The unfused fallback works in fp32, on copies that have every head.
        let wide = query.bytes / element * FP32;
        let [queries, keys, values] = [query, &key, &value].map(|it| run.apply(wide, &[it], 0.0));
        let matrix_product = |bytes, left: Tensor, right: Tensor| {
            run.count(multiply_adds, [left.needs_gradient(), right.needs_gradient()]);
            self.product(bytes, &left, &right)
        };
        let shares =
            self.saving_its_result(&matrix_product(batch.pairs * heads * FP32, queries, keys));
        let mixed = matrix_product(wide, self.dropped(&shares, attention.dropout), values);
        Dry(run.apply(query.bytes, &[&mixed], 0.0))
    }

    fn scored(&self, hidden: &Value) -> Value {
        let (batch, x) = (self.pass.batch, hidden.dry());
        let bytes = x.bytes / batch.tokens * batch.labels;
        if batch.is_packed { Dry(self.pass.run.apply(bytes, &[x], 0.0)) } else { hidden.clone() }
    }

    fn loss(&self, scored: &Value, vocab: i64, logits: &dyn Fn(&Value) -> Value) -> Value {
        let DryPass { run, batch, element, gpu, .. } = self.pass;
        // An absurd number of chunks is walked as fewer and larger ones.
        let rows = (rows_per_chunk(vocab, *gpu) as f64).max((batch.labels / 256.0).ceil());
        let sum = |index: u32| {
            let own = rows.min(batch.labels - f64::from(index) * rows);
            let chunk = run.view(scored.dry().bytes / batch.labels * own, scored.dry());
            let wide = self.cast(logits(&Dry(chunk)).dry(), *element, FP32);
            run.apply(FP32, &[&self.saving_its_result(&wide)], 0.0)
        };
        let sums: Vec<_> = (0..(batch.labels / rows).ceil() as u32).map(sum).collect();
        Dry(run.apply(FP32, &Vec::from_iter(&sums), 0.0))
    }
}

impl DryCall<'_> {
    fn parameters(&self) -> &[usize] {
        &self.pass.partition.tree.nodes[self.node].parameters
    }

    fn weight_shape(&self) -> &[i64] {
        &self.pass.partition.tree.parameters[self.parameters()[0]].shape
    }

    /// The bytes of the module's gradients.
    fn trained(&self) -> f64 {
        let entries = self.parameters().iter().map(|&id| &self.pass.plan.entries[id]);
        entries.filter(|it| it.trainable).map(|it| it.elements as f64 * self.pass.element).sum()
    }

    /// An operation that saves nothing, and whose result is as large as its input.
    fn like(&self, x: &Tensor) -> Tensor {
        self.pass.run.apply(x.bytes, &[x], 0.0)
    }

    fn saving_its_result(&self, x: &Tensor) -> Tensor {
        let y = self.like(x);
        self.pass.run.save(&y, &[&y]);
        y
    }

    fn fused_norm(&self, x: &Tensor, element: f64) -> Tensor {
        let (run, rows) = (self.pass.run, x.bytes / element / self.weight_shape()[0] as f64);
        let y = run.apply(x.bytes, &[x], self.trained());
        run.save(&y, &[x, &run.apply(2.0 * rows * FP32, &[], 0.0)]);
        y
    }

    fn dropped(&self, x: &Tensor, rate: f64) -> Tensor {
        if rate == 0.0 {
            return x.clone();
        }
        let mask = if self.pass.gpu { x.bytes / self.pass.element } else { x.bytes };
        self.product(x.bytes, x, &self.pass.run.apply(mask, &[], 0.0))
    }

    /// A product, which saves each factor if the other factor needs a gradient.
    fn product(&self, bytes: f64, left: &Tensor, right: &Tensor) -> Tensor {
        let y = self.pass.run.apply(bytes, &[left, right], 0.0);
        for (factor, other) in [(left, right), (right, left)] {
            self.pass.run.save(&y, factor.needs_gradient().then_some(other).as_slice());
        }
        y
    }

    fn cast(&self, x: &Tensor, from: f64, to: f64) -> Tensor {
        if from == to { x.clone() } else { self.pass.run.apply(x.bytes / from * to, &[x], 0.0) }
    }
}
