//! What `torch.compile` has made of a job's code.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Frame;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Compilation {
    /// One row for each frame that Dynamo compiled.
    pub graphs: Vec<Graph>,
    pub breaks: Vec<GraphBreak>,
    /// The time of all compiling so far.
    pub compile_ns: u64,
}

impl Compilation {
    pub fn is_empty(&self) -> bool {
        self.graphs.is_empty() && self.breaks.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Graph {
    pub function: Frame,
    /// The path of the module that the function runs in.
    pub module: Option<String>,
    pub operations: u64,
    /// How often the function was compiled.
    pub compiles: u32,
    pub compile_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GraphBreak {
    pub reason: String,
    pub source: Option<Frame>,
    pub count: u32,
}
