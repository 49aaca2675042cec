//! A model's modules, and the hooks on them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModuleInfo {
    /// The root is `""`.
    pub path: String,
    #[serde(rename = "type")]
    pub type_name: String,
    /// Whole, however sharded, with a tied weight once.
    pub params: u64,
    pub trainable: u64,
    /// The same instance also sits under another path.
    pub shared: bool,
    /// One of its own parameters also belongs to another module.
    pub tied: bool,
    /// A `torch.compile` region, which is not looked into.
    pub compiled: bool,
    /// The pipeline stages that run it.
    pub stages: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HookInfo {
    /// `flops`, `time`, `memory`, `numerics`; `gather`, `release`, `reduce`; `send`, `receive`;
    /// for foreign hooks the place where they fire, such as `forward_pre`.
    pub kind: String,
    pub module: String,
    pub owner: Owner,
    /// Foreign hooks only: the function's qualified name.
    #[serde(default)]
    pub function: Option<String>,
    /// Foreign hooks only: `file:line`.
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
