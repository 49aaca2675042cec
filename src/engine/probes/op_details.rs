//! The shapes and operations of each module, taken now and then.

use std::collections::BTreeMap;

use tch::{Kind, Tensor};

use crate::protocol::ModuleDetail;

#[derive(Default)]
pub struct OpDetails(BTreeMap<usize, ModuleDetail>);

impl OpDetails {
    pub fn of(&mut self, node: usize) -> &mut ModuleDetail {
        let empty = || ModuleDetail { module: node as u32, ..ModuleDetail::default() };
        self.0.entry(node).or_insert_with(empty)
    }

    pub fn take(&mut self) -> Vec<ModuleDetail> {
        std::mem::take(&mut self.0).into_values().collect()
    }
}

pub fn describe(tensor: &Tensor) -> String {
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
