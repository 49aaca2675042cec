//! Python stacks as lines of text, for `ctl stacks` and the screen.

use crate::profile::StackGroup;
use crate::protocol::Frame;
use crate::text::rank_list;
use crate::units;

/// Below this time without a move, a rank counts as running.
const STILL_NS: u64 = 3_000_000_000;
/// torch's own wrappers around a call, which only double the length of a stack.
const WRAPPERS: [&str; 5] =
    ["_wrapped_call_impl", "_call_impl", "inner", "decorate_context", "wrapper"];

/// The frames worth showing, innermost first.
pub fn shown(stack: &[Frame]) -> impl Iterator<Item = &Frame> {
    let is_wrapper =
        |it: &Frame| it.file.contains("/torch/") && WRAPPERS.contains(&&it.function[..]);
    stack.iter().rev().filter(move |frame| !is_wrapper(frame))
}

/// `FILE:LINE`, without the folder that a library is installed in.
pub fn location(frame: &Frame) -> String {
    let whole = frame.to_string();
    let in_library = whole.rsplit_once("-packages/").or(whole.rsplit_once("/lib/"));
    in_library.filter(|_| !frame.is_users()).map_or(&whole[..], |(_, rest)| rest).into()
}

/// What a group's ranks do: `still for 14 s · step 21 · forward · blocks.1`.
pub fn state(group: &StackGroup) -> String {
    let point = &group.point;
    let parts = [
        Some(match group.still_ns {
            ..STILL_NS => "running".into(),
            still_ns => format!("still for {}", units::duration(still_ns)),
        }),
        point.step.map(|step| format!("step {step}")),
        group
            .waiting
            .as_ref()
            .map(|it| format!("in {it}"))
            .or(point.phase.map(|it| it.name().into())),
        point.module.clone().filter(|path| !path.is_empty()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" · ")
}

pub fn lines(groups: &[StackGroup]) -> Vec<String> {
    let frames = |stack: &[Frame], indent: &str| -> Vec<String> {
        shown(stack).map(|frame| format!("{indent}{frame} in {}", frame.function)).collect()
    };
    let mut lines = Vec::new();
    for group in groups {
        lines.push(format!("{}: {}", rank_list(group.ranks.iter().copied()), state(group)));
        for worker in &group.workers {
            lines.push(format!("  its loader's worker, pid {}:", worker.pid));
            lines.extend(frames(&worker.stack, "    "));
        }
        lines.extend(frames(&group.frames, "  "));
        lines.extend(group.unreadable.as_ref().map(|why| format!("  {why}")));
    }
    lines
}
