//! Every later version opens these files whole. Never write them again. Those of `format-1` are of
//! one real run, with its host and folder renamed. The others are of a synthetic job that stalls
//! and is killed. Each recording ends with a keyframe.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::v2::{KEYFRAME, Keyframe};
use super::{Stored, v1};
use crate::profile::synthetic::Job;
use crate::profile::{Profile, Snapshot};
use crate::protocol::Record;

macro_rules! fixture {
    ($folder:literal) => {
        (
            include_str!(concat!("../../tests/fixtures/", $folder, "/snapshot.json")),
            include_str!(concat!("../../tests/fixtures/", $folder, "/recording.jsonl")),
        )
    };
}

const FIXTURES: [(&str, &str); 3] =
    [fixture!("format-1"), fixture!("format-1-facts"), fixture!("format-2")];
const RECORDING: &str = FIXTURES[0].1;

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
fn a_snapshot_loses_nothing() {
    for (snapshot, _) in FIXTURES {
        assert_holds_all_of(&open(snapshot), &serde_json::from_str(snapshot).unwrap());
    }
}

#[test]
fn a_recording_loses_nothing_on_its_way_through_the_reducer() {
    for (_, recording) in FIXTURES {
        for line in recording.lines().skip(1) {
            let mut stored: Value = serde_json::from_str(line).unwrap();
            let Some(keyframe) = stored.get_mut("keyframe") else {
                assert_holds_all_of(&serde_json::from_str::<Record>(line).unwrap(), &stored);
                continue;
            };
            if recording.contains(v1::SCHEMA) {
                v1::migrate(keyframe);
            }
            let profile = Profile::from(Keyframe::deserialize(&*keyframe).unwrap());
            assert_holds_all_of(&Keyframe::from(&profile), keyframe);
        }
    }
}

#[test]
fn migration_names_the_hooks_costs_and_changes_nothing_else() {
    for (_, recording) in &FIXTURES[..2] {
        let mut line: Value = serde_json::from_str(recording.lines().last().unwrap()).unwrap();
        let mut migrated = line["keyframe"].clone();
        v1::migrate(&mut migrated);
        for (rank, stored) in
            line["keyframe"]["ranks"].as_array_mut().unwrap().iter_mut().enumerate()
        {
            for (tick, stored) in
                stored["window"]["ticks"].as_array_mut().unwrap().iter_mut().enumerate()
            {
                let listed = stored.as_object_mut().unwrap().remove("hook_ns").unwrap();
                let named = &migrated["ranks"][rank]["window"]["ticks"][tick]["hook_ns"];
                assert!(named["flops"].is_u64());
                assert_eq!(
                    json!(["flops", "time", "memory", "numerics"].map(|it| &named[it])),
                    listed
                );
            }
        }
        assert_holds_all_of(&migrated, &line["keyframe"]);
    }
}

#[test]
fn the_events_and_the_keyframe_each_give_the_runs_snapshot() {
    for (snapshot, recording) in FIXTURES {
        let stored: Value = serde_json::from_str(snapshot).unwrap();
        for text in [recording, &recording[..recording.find(KEYFRAME).unwrap()]] {
            let replayed = serde_json::to_value(open(text)).unwrap();
            for field in ["config", "state", "step", "steps", "modules", "hooks", "ranks"] {
                assert_holds_all_of(&replayed[field], &stored[field]);
            }
        }
        // A stall's full length is in the keyframe alone, since most heartbeats are left out.
        let replayed = open(recording).findings;
        // Later rules may find more in the same facts.
        for stored in open(snapshot).findings {
            let same = replayed.iter().find(|it| it.subject() == stored.subject()).unwrap();
            assert_eq!((&same.message, &same.remedy), (&stored.message, &stored.remedy));
        }
    }
}

#[test]
fn a_damaged_keyframe_of_format_1_is_refused() {
    let ticks = r#"{"ranks":[{"window":{"ticks":[7,{"hook_ns":"x"}]}}]}"#;
    for keyframe in ["7", r#"{"ranks":7}"#, r#"{"ranks":[7]}"#, ticks] {
        let text = format!("{RECORDING}{KEYFRAME}{keyframe}}}\n");
        let problem = Stored::parse(text.into()).err().unwrap();
        assert!(problem.starts_with("is damaged at line 42"), "{problem}");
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

#[test]
fn a_keyframe_and_a_snapshot_keep_marks_collectives_graphs_and_kernels() {
    let profile = Job::compiled().profile;
    let stored = serde_json::to_string(&Keyframe::from(&profile)).unwrap();
    let restored = Profile::from(serde_json::from_str::<Keyframe>(&stored).unwrap());
    let snapshot = profile.snapshot();
    assert!(snapshot.kernels.is_some() && snapshot.compilation.is_some());
    assert!(snapshot.rates.lower_bound && snapshot.ranks[1].coords.tensor == 1);
    assert_eq!(restored.snapshot(), snapshot);

    let mut stored = serde_json::to_value(&snapshot).unwrap();
    stored["rates"]["lower_bound"] = false.into();
    stored["modules"][0]["lower_bound"] = false.into();
    assert_eq!(open(&stored.to_string()), snapshot, "an uncounted operation marks the totals");
}
