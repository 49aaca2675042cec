//! The phases of a step, and the spans of time that they fill.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! phases {
    ($($(#[$doc:meta])* $phase:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, JsonSchema)]
        pub enum Phase {
            $($(#[$doc])* #[serde(rename = $name)] $phase,)*
        }

        impl Phase {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$phase),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

phases! {
    Data = "data",
    Forward = "forward",
    Backward = "backward",
    Recompute = "recompute",
    Optimizer = "optimizer",
    /// The rank gathers weights from other replicas.
    Gather = "gather",
    /// The rank reduces gradients, and agrees with the others on their norm.
    Reduce = "reduce",
    /// The rank exchanges tokens with other ranks, as experts do.
    AllToAll = "all_to_all",
    /// The rank waits for another pipeline stage.
    Idle = "idle",
    /// The job evaluates its model between two updates.
    Evaluation = "evaluation",
    Checkpoint = "checkpoint",
    Compile = "compile",
    Other = "other",
}

impl Phase {
    /// Whether the rank is in a collective, and so depends on other ranks to go on.
    pub fn is_collective(self) -> bool {
        matches!(self, Self::Gather | Self::Reduce | Self::AllToAll)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Span {
    pub phase: Phase,
    /// The number of the span's micro-batch, from 0.
    pub micro_batch: Option<u32>,
    /// The time from the start of the step to the start of the span.
    pub start_ns: u64,
    pub time_ns: u64,
}

/// Spans of one rank nest: a step holds phases, which hold modules, which hold modules.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TraceSpan {
    /// A module's path, or a label such as `step 12` or `forward 3`.
    pub name: String,
    /// The span's phase, or `None` for the step itself.
    pub phase: Option<Phase>,
    /// The Unix time at which the span began, by the source's clock.
    pub start_ns: u64,
    pub time_ns: u64,
    /// Whether the span is a kernel on the GPU, which has a track of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_gpu: bool,
}
