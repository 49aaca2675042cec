//! The shapes and operations of each module, taken now and then.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use crate::protocol::{ModuleDetail, Op, Pass};

#[derive(Default)]
pub struct OpDetails(BTreeMap<usize, ModuleDetail>);

impl OpDetails {
    fn of(&mut self, node: usize) -> &mut ModuleDetail {
        self.0
            .entry(node)
            .or_insert_with(|| ModuleDetail { module: node as u32, ..ModuleDetail::default() })
    }

    pub fn note_inputs(&mut self, node: usize, tensors: &[Tensor]) {
        self.of(node).inputs = tensors.iter().map(describe).collect();
    }

    pub fn note_outputs(&mut self, node: usize, tensors: &[Tensor]) {
        self.of(node).outputs = tensors.iter().map(describe).collect();
    }

    pub fn note_op(
        &mut self,
        node: usize,
        pass: Pass,
        name: &str,
        flops: Option<u64>,
        time_ns: Option<u64>,
    ) {
        let ops = &mut self.of(node).ops;
        let Some(op) = ops.iter_mut().find(|op| op.pass == pass && op.name == name) else {
            return ops.push(Op { name: name.into(), pass, calls: 1, flops, time_ns });
        };
        let add = |sum: Option<u64>, more: Option<u64>| Some(sum? + more?);
        (op.calls, op.flops, op.time_ns) =
            (op.calls + 1, add(op.flops, flops), add(op.time_ns, time_ns));
    }

    pub fn take(&mut self) -> Vec<ModuleDetail> {
        std::mem::take(&mut self.0).into_values().collect()
    }
}

fn describe(tensor: &Tensor) -> String {
    let kind = match tensor.kind() {
        Kind::Float => "f32".into(),
        Kind::Double => "f64".into(),
        Kind::Half => "f16".into(),
        Kind::BFloat16 => "bf16".into(),
        Kind::Int => "i32".into(),
        Kind::Int64 => "i64".into(),
        other => format!("{other:?}").to_lowercase(),
    };
    format!("{kind}{:?}", tensor.size())
}
