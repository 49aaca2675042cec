//! Turns a keyframe of format 1 into one of format 2. Whatever has the wrong shape is left as it is,
//! for format 2's reader to refuse.

use serde_json::{Value, json};

pub const SCHEMA: &str = "dstop.recording/1";
/// The kinds of hook whose costs a sample lists, in their order.
const HOOK_KINDS: [&str; 4] = ["flops", "time", "memory", "numerics"];

pub fn migrate(keyframe: &mut Value) {
    if let Some(changed_at) = keyframe.get("changed_at").cloned() {
        fill_in(keyframe, "setup_since", changed_at);
    }
    for rank in items(keyframe, "/ranks") {
        // Where only sampled steps were timed, they stand for all steps, and hold no warm-up.
        let block = |tick: &mut Value| json!({"steps": 1, "time_ns": tick.get("time_ns"), "phases": tick.get("phases")});
        let blocks: Vec<_> = items(rank, "/window/ticks").rev().map(block).collect();
        fill_in(rank, "timings", json!({"blocks": blocks, "seen": u64::MAX}));
        for costs in items(rank, "/window/ticks").filter_map(|tick| tick.get_mut("hook_ns")) {
            if let Value::Array(list) = costs {
                let by_kind = HOOK_KINDS.into_iter().zip(list.drain(..));
                *costs = by_kind.filter(|(_, cost)| !cost.is_null()).collect();
            }
        }
    }
}

fn items<'a>(value: &'a mut Value, path: &str) -> impl DoubleEndedIterator<Item = &'a mut Value> {
    value.pointer_mut(path).and_then(Value::as_array_mut).into_iter().flatten()
}

fn fill_in(object: &mut Value, key: &str, value: Value) {
    if let Value::Object(fields) = object {
        fields.entry(key).or_insert(value);
    }
}
