//! The parts from which rules word their findings.

use crate::protocol::{Finding, Frame, HookInfo, HotLine, IdleModule, Phase, Severity, StepPoint};
pub use crate::units::percent;

/// A warning about no particular module or rank. The kind is filled in from the rule's name.
pub fn finding(message: String, remedy: impl Into<String>) -> Finding {
    Finding { message, remedy: Some(remedy.into()), ..Finding::default() }
}

pub fn error(message: String, remedy: impl Into<String>) -> Finding {
    Finding { severity: Severity::Error, ..finding(message, remedy) }
}

impl Finding {
    pub(super) fn on(self, rank: u32, point: &StepPoint) -> Self {
        Self { rank: Some(rank), step: point.step, module: point.module.clone(), ..self }
    }

    pub(super) fn at(self, source: Option<&Frame>) -> Self {
        Self { source: source.map(Frame::to_string), ..self }
    }

    pub(super) fn with_stack(self, stack: &[Frame]) -> Self {
        Self { stack: stack.into(), ..self.at(Frame::source_in(stack)) }
    }
}

pub fn quote_module(path: &str) -> String {
    if path.is_empty() { "the model".into() } else { format!("`{path}`") }
}

pub fn quote_hook(hook: &HookInfo) -> String {
    let source = hook.source.as_ref().map_or(String::new(), |source| format!(" ({source})"));
    format!("`{}`{source}", hook.function.as_deref().unwrap_or_default())
}

/// `in step 21, in the forward pass of `blocks.1``.
pub fn at_point(StepPoint { step, phase, module }: &StepPoint) -> String {
    let module = module.as_deref().map(quote_module);
    let part = match (phase, module) {
        (Some(pass @ (Phase::Forward | Phase::Backward)), module) => {
            let of = module.map_or(String::new(), |module| format!(" of {module}"));
            Some(format!("in the {} pass{of}", pass.name()))
        }
        (Some(Phase::Evaluation), Some(module)) => Some(format!("while evaluating {module}")),
        (_, Some(module)) => Some(format!("in {module}")),
        (Some(Phase::Data), _) => Some("while getting a batch".into()),
        (Some(Phase::Optimizer), _) => Some("in the update".into()),
        (Some(Phase::Evaluation), _) => Some("while evaluating".into()),
        (Some(Phase::Checkpoint), _) => Some("while saving".into()),
        (Some(Phase::Compile), _) => Some("while compiling".into()),
        (Some(Phase::Other), _) => Some("outside the model".into()),
        _ => None,
    };
    let parts: Vec<_> =
        step.map(|step| format!("in step {step}")).into_iter().chain(part).collect();
    if parts.is_empty() { "before training".into() } else { parts.join(", ") }
}

/// `` `upload` (train.py:6)``, with the library's function below it if there is one.
pub fn hot_line(HotLine { source, innermost, .. }: &HotLine) -> String {
    let line = |frame: &Frame| match &frame.function[..] {
        "<module>" => frame.short(),
        function => format!("`{function}` ({})", frame.short()),
    };
    match innermost == source || innermost.file.contains("/torch/_") {
        true => line(source),
        false => format!("{}, mostly in {}", line(source), line(innermost)),
    }
}

pub fn parameter_list(idle: &IdleModule) -> String {
    let more = if idle.tensors > idle.parameters.len() { ", …" } else { "" };
    idle.parameters.join(", ") + more
}

pub fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}
