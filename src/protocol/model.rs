//! A model's modules, and the hooks on them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModuleInfo {
    /// The module's dotted path. The root's is `""`.
    pub path: String,
    #[serde(rename = "type")]
    pub type_name: String,
    /// The module's parameters, however they are sharded, with a tied weight counted once.
    pub params: u64,
    pub trainable: u64,
    /// Whether the same module also sits under another path.
    pub shared: bool,
    /// Whether one of the module's own parameters also belongs to another module.
    pub tied: bool,
    /// Whether the module runs under `torch.compile`.
    pub compiled: bool,
    /// The pipeline stages that run the module.
    pub stages: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HookInfo {
    /// What the hook does, such as `flops`, `time`, `gather` or `send`. For a foreign hook it is
    /// the place where the hook fires, such as `forward_pre`.
    pub kind: String,
    pub module: String,
    pub owner: Owner,
    /// The qualified name of a foreign hook's function.
    #[serde(default)]
    pub function: Option<String>,
    /// Where a foreign hook's function is defined, as `file:line`.
    #[serde(default)]
    pub source: Option<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    User,
    Zero,
    Pipeline,
    Foreign,
}
