//! The kinds of hook, for both the config and the engine.

use strum::{EnumCount, EnumString, IntoStaticStr, VariantArray};

/// Every kind, in firing order. tests/vectors/hook_kinds.json lists those that users attach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum HookKind {
    Receive,
    Gather,
    Flops,
    Time,
    Memory,
    Numerics,
    Kernels,
    Reduce,
    Release,
    Send,
}

impl HookKind {
    /// The kinds that users attach, which fire between those of ZeRO and the pipeline.
    pub const USER: &[Self] =
        Self::VARIANTS.split_at(Self::Reduce as usize).0.split_at(Self::Gather as usize + 1).1;

    pub fn user_names() -> Vec<&'static str> {
        Self::USER.iter().map(Into::into).collect()
    }
}
