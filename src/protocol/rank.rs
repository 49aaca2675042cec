//! Where a rank is: in the mesh of ranks, and in its step.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A rank's index along each axis of parallelism. An axis that is left out is 0.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(default)]
pub struct RankCoords {
    /// The pipeline stage. Stages run different layers on the same samples.
    #[serde(rename = "stage")]
    pub pipeline: u32,
    /// The data-parallel replica. Replicas run the same layers on different samples.
    #[serde(rename = "replica")]
    pub data: u32,
    /// Tensor-parallel ranks run different slices of a layer on the same tokens.
    #[serde(skip_serializing_if = "is_zero")]
    pub tensor: u32,
    /// Context-parallel ranks take different tokens of the same samples.
    #[serde(skip_serializing_if = "is_zero")]
    pub context: u32,
    /// Expert-parallel ranks hold different experts, and take different samples.
    #[serde(skip_serializing_if = "is_zero")]
    pub expert: u32,
}

fn is_zero(index: &u32) -> bool {
    *index == 0
}

/// Each method keeps some axes, so that ranks are alike in one respect if its results are equal.
impl RankCoords {
    /// Which samples of the batch the rank works on.
    pub fn samples(self) -> Self {
        Self { data: self.data, expert: self.expert, ..Self::default() }
    }

    /// Which tokens of the batch the rank works on.
    pub fn tokens(self) -> Self {
        Self { context: self.context, ..self.samples() }
    }

    /// Which part of one micro-batch's activations the rank holds.
    pub fn activations(self) -> Self {
        Self { data: 0, expert: 0, ..self }
    }

    /// Which work the rank does on its samples. Only replicas do the same.
    pub fn work(self) -> Self {
        Self { data: 0, ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Activity {
    /// The step under way, from 1.
    pub step: u64,
    pub module: Option<String>,
    /// The operation in which the rank waits for other ranks, such as `gather`.
    pub waiting: Option<String>,
}
