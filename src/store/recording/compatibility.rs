//! Every later version opens these files whole. They are of one real run, with its host and folder
//! renamed and a keyframe at the recording's end. Never write them again.

use serde::Serialize;
use serde_json::{Value, json};

use super::KEYFRAME;
use crate::profile::{Keyframe, Snapshot};
use crate::protocol::Record;
use crate::store::Stored;

const SNAPSHOT: &str = include_str!("../../../tests/fixtures/format-1/snapshot.json");
const RECORDING: &str = include_str!("../../../tests/fixtures/format-1/recording.jsonl");

fn open(text: &str) -> Snapshot {
    Stored::parse(text.into()).unwrap().last_snapshot()
}

/// Fields have defaults, so one that was renamed or dropped would load without a word.
fn assert_holds_all_of(loaded: &impl Serialize, stored: &Value) {
    fn compare(loaded: &Value, stored: &Value, at: String) {
        match stored {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, v)| compare(&loaded[key], v, format!("{at}.{key}")));
            }
            Value::Array(items) => {
                let numbered = items.iter().enumerate();
                numbered.for_each(|(n, item)| compare(&loaded[n], item, format!("{at}[{n}]")));
            }
            _ => assert_eq!(loaded, stored, "at {at}"),
        }
    }
    compare(&serde_json::to_value(loaded).unwrap(), stored, String::new());
}

#[test]
fn a_snapshot_of_format_1_loses_nothing() {
    assert_holds_all_of(&open(SNAPSHOT), &serde_json::from_str(SNAPSHOT).unwrap());
}

#[test]
fn a_recording_of_format_1_loses_nothing() {
    for line in RECORDING.lines().skip(1) {
        let stored: Value = serde_json::from_str(line).unwrap();
        match stored.get("keyframe") {
            Some(keyframe) => {
                let loaded: Keyframe = serde_json::from_value(keyframe.clone()).unwrap();
                assert_holds_all_of(&loaded, keyframe);
            }
            None => assert_holds_all_of(&serde_json::from_str::<Record>(line).unwrap(), &stored),
        }
    }
}

#[test]
fn its_events_and_its_keyframe_each_give_the_runs_snapshot() {
    let stored: Value = serde_json::from_str(SNAPSHOT).unwrap();
    for text in [RECORDING, &RECORDING[..RECORDING.find(KEYFRAME).unwrap()]] {
        let replayed = serde_json::to_value(open(text)).unwrap();
        for field in ["config", "state", "step", "steps", "modules", "hooks", "ranks"] {
            assert_holds_all_of(&replayed[field], &stored[field]);
        }
    }
}

#[test]
fn findings_that_were_recorded_as_prose_are_shown_as_they_were() {
    let finding = |kind: &str, message: &str| json!({"kind": kind, "module": null, "rank": 1, "message": message, "remedy": "wait"});
    let line = |rank: Value, event: Value| json!({"at_ns": 1, "rank": rank, "event": event});
    let raised = format!(r#""raised":[[0,{}]]"#, finding("no_gradient", "none"));
    let mut text = RECORDING.replace(r#""raised":[]"#, &raised);
    let mut messages_after = |line: Value| {
        text += &format!("{line}\n");
        open(&text).findings.into_iter().map(|it| it.message).collect::<Vec<_>>()
    };
    let stall = |message| line(Value::Null, json!({"finding": finding("stall", message)}));
    let cleared = |rank| line(rank, json!({"cleared": {"kind": "stall"}}));
    assert_eq!(messages_after(stall("3 s")), ["none", "3 s"]);
    assert_eq!(messages_after(stall("8 s")), ["none", "8 s"]);
    assert_eq!(messages_after(cleared(json!(0))), ["none", "8 s"], "not rank 0's to clear");
    assert_eq!(messages_after(cleared(Value::Null)), ["none"]);
}
