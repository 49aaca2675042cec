//! The measurements that events carry and snapshots repeat. Absent means not measured.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Phase, Real, Span};

/// One step on one rank. Indices refer to that rank's latest `Modules` and `Hooks`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Sample {
    pub step: u64,
    /// The Unix time at which the step began, by the source's clock.
    pub start_ns: u64,
    pub time_ns: u64,
    /// The phases, which sum to `time_ns`. Empty for a step that the Python agent only counted.
    pub phases: BTreeMap<Phase, u64>,
    /// The spans, in order and not overlapping.
    pub spans: Vec<Span>,
    /// Every module that has a user hook or traffic on this rank, called or not.
    pub modules: Vec<ModuleSample>,
    /// A cost for each hook of the inventory; `None` where calls cannot be seen.
    pub hooks: Vec<Option<HookCost>>,
    pub bytes: Bytes,
    pub peak_at: Option<Moment>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collectives: Vec<CollectiveTraffic>,
}

/// One rank's calls of one collective operation on one group, in one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CollectiveTraffic {
    pub operation: String,
    pub group: String,
    /// The size of the group.
    pub ranks: u32,
    pub calls: u64,
    pub bytes: u64,
    pub wait_ns: u64,
}

/// A module's figures, including its children's, summed over the step's micro-batches.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModuleSample {
    pub module: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flops: Option<Passes>,
    /// Whether something in or below the module is uncounted, so that `flops` is a lower bound.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lower_bound: bool,
    /// The time of computation alone. Time blocked on other ranks is in `traffic`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_ns: Option<Passes>,
    /// Whether `time_ns` includes a share of a fused kernel.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
    /// On a module that holds experts: the tokens that each got on this rank.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expert_tokens: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numerics: Option<Box<Numerics>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
}

impl ModuleSample {
    /// Drops each group of figures unless the kind of hook that measures it is on the module.
    pub fn keep_measured(&mut self, has_hook: impl Fn(&str) -> bool) {
        self.flops.take_if(|_| !has_hook("flops"));
        self.time_ns.take_if(|_| !has_hook("time"));
        self.memory.take_if(|_| !has_hook("memory"));
        self.numerics.take_if(|_| !has_hook("numerics"));
        self.lower_bound &= self.flops.is_some();
        self.estimated &= self.time_ns.is_some();
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Passes {
    pub forward: u64,
    pub backward: u64,
    pub recompute: u64,
}

impl Passes {
    pub fn total(&self) -> u64 {
        self.forward.saturating_add(self.backward).saturating_add(self.recompute)
    }

    pub fn of(&mut self, pass: Pass) -> &mut u64 {
        match pass {
            Pass::Forward => &mut self.forward,
            Pass::Backward => &mut self.backward,
            Pass::Recompute => &mut self.recompute,
        }
    }
}

impl std::ops::AddAssign for Passes {
    fn add_assign(&mut self, other: Self) {
        self.forward = self.forward.saturating_add(other.forward);
        self.backward = self.backward.saturating_add(other.backward);
        self.recompute = self.recompute.saturating_add(other.recompute);
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Pass {
    Forward,
    Backward,
    Recompute,
}

/// A module's memory for one micro-batch, so stages add up and replicas do not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    /// Bytes that the module made and that are still held when the backward pass begins.
    pub activations: u64,
    /// The most that the allocator rose above its level at the module's entry.
    pub peak: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Traffic {
    /// Bytes that this rank sent and received for the module.
    pub bytes: u64,
    pub blocked_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Numerics {
    pub output: Option<Distribution>,
    /// The gradient with respect to the output.
    pub gradient: Option<Distribution>,
    /// L2 norms over the module's parameters. A rank gives those of its own share, so that the
    /// whole is the root of the sum of squares over ranks.
    pub grad_norm: Option<Real>,
    pub weight_norm: Option<Real>,
    /// The norm of the step's update. Divided by `weight_norm`, it is the update-to-weight ratio.
    pub update_norm: Option<Real>,
}

/// The values of a tensor. The mean, spread and largest magnitude are those of the finite ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Distribution {
    pub count: u64,
    pub mean: Real,
    pub std: Real,
    pub max_abs: Real,
    pub zeros: u64,
    pub non_finite: u64,
    /// Counts of an evenly spaced sample of the finite non-zero magnitudes. Bin `i` starts at
    /// `2^(2i - 24)`; the first and last of the 16 bins take everything beyond them.
    pub histogram: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HookCost {
    /// The calls since the hook was attached.
    pub calls: u64,
    /// The total cost since the hook was attached.
    pub cost_ns: u64,
    /// The mean cost per step since the previous sample.
    pub step_cost_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Bytes {
    /// The bytes of parameters that the rank holds between steps, as do `grads` and `optimizer`.
    pub params: Option<u64>,
    pub grads: Option<u64>,
    /// The bytes of the optimizer's moments, and of master weights under bf16.
    pub optimizer: Option<u64>,
    /// The most that micro-batches in flight held for backward at once.
    pub activations: Option<u64>,
    /// The allocator's peak in the step.
    pub peak: Option<u64>,
}

/// A place in a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    pub phase: Phase,
    pub micro_batch: Option<u32>,
    pub module: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModuleDetail {
    pub module: u32,
    /// The type and shape of each input, for example `f32[2, 128, 768]`.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The operations of one step that ran in the module itself, or in children with no hook.
    pub ops: Vec<Op>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Op {
    pub name: String,
    pub pass: Pass,
    pub calls: u64,
    /// The operation's FLOPs. `null` marks a heavy one that has no formula, and so is in no total.
    pub flops: Option<u64>,
    pub time_ns: Option<u64>,
}

impl Op {
    /// Adds each operation to the sum of the same name and pass.
    pub fn add_all(sums: &mut Vec<Self>, ops: &[Self]) {
        let both = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_add(b?));
        for (index, op) in ops.iter().enumerate() {
            // Replicas list the same operations in the same order, so look there first.
            let same = (index..sums.len())
                .chain(0..index.min(sums.len()))
                .find(|&place| sums[place].pass == op.pass && sums[place].name == op.name);
            let Some(sum) = same.map(|place| &mut sums[place]) else {
                sums.push(op.clone());
                continue;
            };
            sum.calls = sum.calls.saturating_add(op.calls);
            (sum.flops, sum.time_ns) = (both(sum.flops, op.flops), both(sum.time_ns, op.time_ns));
        }
    }
}

/// One reading from NVML.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gpu {
    pub index: u32,
    pub name: String,
    pub utilisation_percent: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
    pub power_mw: Option<u32>,
    pub temperature_c: Option<u32>,
}
