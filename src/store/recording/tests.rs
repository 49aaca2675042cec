use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::recorder::Limits;
use super::replay::Replay;
use super::*;
use crate::client::feed::Update;
use crate::diagnose::ending;
use crate::error::Failure;
use crate::export::diff::{Comparison, report};
use crate::export::{module_csv, module_table};
use crate::profile::synthetic::{BUSY, Job, MS, SILENT};
use crate::profile::{Profile, Snapshot};
use crate::protocol::{Cause, ClientRequest, Command, Event, Exit, Fact, Phase};
use crate::store::Stored;
use crate::store::v2::{Keyframe, SCHEMA};

const ROOMY: Limits = Limits { file: 1 << 30, segment_bytes: 1 << 30, samples_per_s: 0 };

/// With a straggler, a change of hooks and varying times, so that all of the reducer's state counts.
fn eventful(steps: u64) -> Job {
    let mut job = Job::new(2, 2);
    for kinds in [&["flops", "time"][..], &["flops", "time", "memory"]] {
        job.attach(kinds);
        job.train(steps / 2, |rank, sample| {
            sample.modules[0].time_ns.as_mut().unwrap().forward += sample.step * 1000;
            let phase = if rank == 2 { Phase::Forward } else { Phase::Reduce };
            *sample.phases.entry(phase).or_default() += 30 * MS;
        });
        job.send(1, Event::Log("a line".into()));
    }
    job.tell(Event::Done);
    job
}

fn record(job: &Job, limits: Limits) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let (mut recorder, mut profile) = (Recorder::start(folder.path(), limits), Profile::default());
    for record in &job.records {
        profile.apply(record);
        assert_eq!(recorder.record(record, &profile), None);
    }
    assert_eq!(recorder.finish(&profile), None);
    fs::read(folder.path().join(FILE_NAME)).unwrap()
}

fn open(bytes: &[u8]) -> Result<Snapshot, String> {
    Stored::parse(bytes.into()).map(Stored::last_snapshot)
}

fn steps_of_frames(bytes: Vec<u8>) -> Vec<u64> {
    let mut replay = Replay::new(bytes).unwrap();
    (0..replay.frames()).map(|frame| replay.snapshot(frame).step).collect()
}

#[test]
fn a_replay_steps_both_ways_and_ends_with_the_live_snapshot() {
    let job = eventful(24);
    let feed = Stored::parse(record(&job, ROOMY)).unwrap().into_feed();
    let shown = || match [(); 2].map(|()| feed.updates.recv().unwrap()) {
        [Update::Position { frame, frames: 24 }, Update::Snapshot(snapshot)] => {
            (frame, Snapshot::clone(&snapshot))
        }
        _ => panic!("expected a position and a snapshot"),
    };
    assert_eq!(shown(), (23, job.profile.snapshot()));
    for (sought, frame) in [(3, 3), (4, 4), (0, 0), (99, 23)] {
        feed.requests.send(ClientRequest::Seek(sought)).unwrap();
        let (position, snapshot) = shown();
        assert_eq!((position, snapshot.step), (frame, frame as u64 + 1));
    }
    feed.requests.send(ClientRequest::Command { ticket: 7, command: Command::Pause }).unwrap();
    assert!(matches!(feed.updates.recv(), Ok(Update::Reply { ticket: 7, outcome: Err(_) })));
}

#[test]
fn a_keyframe_anywhere_stands_in_for_all_before_it() {
    for (job, findings) in [(eventful(22), 1), (stalls_and_a_crash(), 3)] {
        let (mut live, mut restored) = (Profile::default(), Profile::default());
        for record in &job.records {
            live.apply(record);
            restored.apply(record);
            let stored = serde_json::to_vec(&Keyframe::from(&restored)).unwrap();
            restored = serde_json::from_slice::<Keyframe>(&stored).unwrap().into();
            assert_eq!(restored.snapshot(), live.snapshot());
        }
        assert_eq!(live.findings().len(), findings);
    }
}

/// Rank 1 stalls for a minute and recovers; later it stalls again, and is killed.
fn stalls_and_a_crash() -> Job {
    let mut job = Job::new(1, 3);
    job.train(3, |_, _| {});
    job.wait(1, &[BUSY; 3]);
    job.wait(60, &["gather", SILENT, "gather"]);
    job.send(0, Event::Fact(Fact::Checkpoint { step: 3, error: Some("no room".into()) }));
    for _ in 0..2 {
        job.train(1, |_, _| {});
        job.wait(1, &[BUSY; 3]);
    }
    job.wait(10, &["reduce", SILENT, "reduce"]);
    job.send(0, Event::Cause(Cause::PeerLost));
    job.send(0, Event::Failed(Failure::run("reset")));
    job.send(1, Event::Disconnected);
    job.send(1, Event::Exited(Exit::OutOfMemory));
    job.wait(2, &[SILENT, SILENT, "reduce"]);
    job.tell(Event::Failed(ending(&job.profile, 3, "use less").unwrap().unwrap_err()));
    job
}

#[test]
fn a_replay_shows_the_stalls_and_the_crash_of_the_live_run_from_few_heartbeats() {
    let job = stalls_and_a_crash();
    let mut live = Profile::default();
    let moments: Vec<_> = (job.records.iter())
        .map(|record| {
            live.apply(record);
            (live.step, live.findings())
        })
        .collect();
    let bytes = record(&job, ROOMY);
    let text = String::from_utf8(bytes.clone()).unwrap();
    assert!(text.matches(r#""event":{"heartbeats""#).count() <= 10);
    assert!(!text.contains(r#""event":{"activity""#) && !text.contains(r#""event":"tick""#));

    let mut replay = Replay::new(bytes).unwrap();
    let frames: Vec<_> = (0..replay.frames()).map(|frame| replay.snapshot(frame)).collect();
    let mut later = moments.iter();
    for frame in &frames {
        let shown = (frame.step, frame.findings.clone());
        assert!(later.any(|moment| *moment == shown), "{shown:?}");
    }
    let is_stalled = |frame: &Snapshot| frame.findings.iter().any(|it| it.kind == "stall");
    let stalled = |step| frames.iter().filter(move |it| it.step == step).map(is_stalled);
    assert!(stalled(3).eq([false, true, true, true, true, true, true]));
    assert!(stalled(5).eq([false, true, true, true]));
    assert_eq!(frames.last(), Some(&job.profile.snapshot()));
}

#[test]
fn a_recording_holds_what_the_blame_rests_on() {
    let job = stalls_and_a_crash();
    let text = String::from_utf8(record(&job, ROOMY)).unwrap();
    let last: Value = serde_json::from_str(text.lines().last().unwrap()).unwrap();
    let keyframe: Keyframe = serde_json::from_value(last["keyframe"].clone()).unwrap();
    let failure = ending(&keyframe.into(), 3, "use less").unwrap().unwrap_err();
    assert!(
        failure.message.starts_with("rank 1 ran out of memory in step 6, last seen in module h.1")
    );
    assert_eq!(Some(failure), job.profile.snapshot().failure);
}

#[test]
fn a_long_recording_stays_in_its_size_and_spans_the_run() {
    let job = eventful(600);
    let limits = Limits { file: 3 << 20, segment_bytes: 1 << 18, samples_per_s: 1 << 30 };
    let bytes = record(&job, limits);
    assert!(bytes.len() < 4 << 20, "{}", bytes.len());
    assert_eq!(open(&bytes).unwrap(), job.profile.snapshot());
    let steps = steps_of_frames(bytes);
    assert!(steps.is_sorted() && steps.len() < 400 && steps[0] < 50, "{steps:?}");
    assert!(steps.ends_with(&[598, 599, 600]));
}

#[test]
fn keyframes_too_large_for_the_limit_still_leave_a_history() {
    let job = eventful(600);
    let bytes = record(&job, Limits { file: 1, segment_bytes: 1, samples_per_s: 1 << 30 });
    let keyframe = serde_json::to_vec(&Keyframe::from(&job.profile)).unwrap().len();
    assert!(bytes.len() < 11 * keyframe, "{} and {keyframe}", bytes.len());
    let steps = steps_of_frames(bytes);
    assert!(steps[0] < 50 && steps.ends_with(&[598, 599, 600]), "{steps:?}");
}

#[test]
fn thinned_samples_lose_no_step_and_are_of_one_step_on_all_ranks() {
    let job = eventful(100);
    let bytes = record(&job, Limits { segment_bytes: 1 << 16, samples_per_s: 1 << 13, ..ROOMY });
    assert_eq!(open(&bytes).unwrap(), job.profile.snapshot());
    let lines = serde_json::Deserializer::from_slice(&bytes).into_iter::<Value>();
    let sampled =
        lines.filter_map(|line| line.unwrap()["event"]["report"]["sample"]["step"].as_u64());
    let sampled: Vec<_> = sampled.collect();
    assert!(sampled.chunk_by(|a, b| a == b).all(|round| round.len() == 4), "{sampled:?}");
    assert!(sampled.len() < 4 * 25 && sampled.last() > Some(&80), "{sampled:?}");
    assert!(steps_of_frames(bytes).into_iter().eq(1..=100));
}

#[test]
fn a_flood_of_output_loses_no_step_and_keeps_the_last_lines() {
    let mut job = Job::new(1, 1);
    for step in 0..20 {
        job.train(1, |_, _| {});
        (0..150).for_each(|line| job.tell(Event::Log(format!("{step} {line:>1000}"))));
    }
    let bytes =
        record(&job, Limits { file: 1 << 20, segment_bytes: 1 << 18, samples_per_s: 1 << 16 });
    assert_eq!(open(&bytes).unwrap(), job.profile.snapshot());
    assert!(steps_of_frames(bytes).into_iter().eq(1..=20));
}

#[test]
fn a_folder_that_cannot_be_written_is_reported_once() {
    let job = eventful(2);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut recorder = Recorder::start(file.path(), super::LIMITS);
    let mut complaints: Vec<_> =
        job.records.iter().filter_map(|record| recorder.record(record, &job.profile)).collect();
    complaints.extend(recorder.finish(&job.profile));
    assert!(complaints.len() == 1 && complaints[0].contains("the run goes on"), "{complaints:?}");
}

#[test]
fn bad_files_are_told_apart() {
    let recording = String::from_utf8(record(&eventful(2), ROOMY)).unwrap();
    let snapshot = serde_json::to_string(&eventful(2).profile.snapshot()).unwrap();
    let deep = format!(r#"{{"schema":"dstop.snapshot/1","config":{}"#, "[".repeat(100_000));
    for (text, expected) in [
        ("\n", "is empty"),
        ("{}", "neither a snapshot nor a recording"),
        ("[model]", "neither a snapshot nor a recording"),
        (r#"{"step":"x","schema":"dstop.snapshot/2"}"#, "newer format, dstop.snapshot/2"),
        (&recording.replace("recording/2", "recording/12"), "newer format, dstop.recording/12"),
        (&snapshot[..500], "is cut off"),
        (&snapshot.replace(r#""step":2"#, r#""step":-2"#), "is damaged: invalid value"),
        (&recording.replace('\n', "\r"), "one JSON value a line"),
        (&recording.replace("\"done", "\"gone"), "unknown variant `gone`"),
        (&deep, "recursion limit"),
        (&recording.replacen("hello", "hallo", 1), "at line 3: unknown variant `hallo`"),
    ] {
        let problem = open(text.as_bytes()).unwrap_err();
        assert!(problem.contains(expected), "{expected:?} is not in {problem:?}");
    }
    let missing = Stored::open(Path::new("no such file")).err().unwrap();
    assert!(missing.code == 2 && missing.message.contains("no such file"));
}

/// Everything that is done with an opened file.
fn use_up(snapshot: &Snapshot, other: &Snapshot) {
    let again = open(&serde_json::to_vec(snapshot).unwrap()).unwrap();
    assert_eq!(again.modules, snapshot.modules);
    let texts = [
        module_table(snapshot, None),
        module_csv(snapshot).unwrap(),
        report(&Comparison::new(snapshot, other), snapshot, other),
        report(&Comparison::new(other, snapshot), other, snapshot),
    ];
    assert!(!texts.concat().contains('\x1b'));
}

/// Gives one value in `rarity` an extreme one of the same type.
fn distort(value: &mut Value, seed: &mut u64, rarity: u64) {
    *seed = xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes());
    let (hit, choice) = (seed.is_multiple_of(rarity), (*seed >> 32) as usize);
    match value {
        Value::Number(_) if hit => {
            *value = json!([0, 1, 3, 99, u32::MAX.into(), u64::MAX][choice % 6])
        }
        Value::String(text) if hit && text.starts_with("h.") => {
            *text = ["", "h", "..", "h.0", "\x1b[2J"][choice % 5].into();
        }
        Value::String(text) if text == "engine" && choice % 2 == 0 => *text = "python".into(),
        Value::Object(phases) if phases.contains_key("other") && choice % 16 == 0 => phases.clear(),
        Value::Array(items) if hit => items.truncate(choice % 4),
        Value::Array(items) => items.iter_mut().for_each(|item| distort(item, seed, rarity)),
        Value::Object(table) => table.values_mut().for_each(|item| distort(item, seed, rarity)),
        _ => {}
    }
}

static SAMPLE: std::sync::LazyLock<(Vec<u8>, Snapshot)> = std::sync::LazyLock::new(|| {
    let mut job = Job::new(2, 1);
    job.train(11, |_, _| {});
    (
        record(&job, Limits { segment_bytes: 30_000, samples_per_s: 1 << 30, ..ROOMY }),
        job.profile.snapshot(),
    )
});

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_recording_cut_off_anywhere_opens(cut: prop::sample::Index, zeros in 0..2usize) {
        let header = SCHEMA.len() + r#"{"schema":""}."#.len();
        let mut bytes = SAMPLE.0[..header + cut.index(SAMPLE.0.len() - header)].to_vec();
        // A file system may leave zeros where the last write should have gone.
        bytes.extend(vec![0; 100 * zeros]);
        let snapshot = open(&bytes).unwrap();
        prop_assert!(SAMPLE.1.steps.starts_with(&snapshot.steps));
    }

    #[test]
    fn any_figure_or_index_is_survived(mut seed: u64, rarity in 20..400u64) {
        // Lines that no longer parse are left out, so that the rest reach the reducer.
        let mut lines = serde_json::Deserializer::from_slice(&SAMPLE.0).into_iter::<Value>();
        let mut text = format!("{}\n", lines.next().unwrap().unwrap());
        let header = text.clone();
        for mut line in lines.map(Result::unwrap) {
            distort(&mut line, &mut seed, rarity);
            if open(format!("{header}{line}\n").as_bytes()).is_ok() {
                text += &format!("{line}\n");
            }
        }
        let mut replay = Replay::new(text.into_bytes()).unwrap();
        for frame in [replay.frames() * 3 / 4, usize::MAX] {
            use_up(&replay.snapshot(frame), &SAMPLE.1);
        }

        let mut snapshot = serde_json::to_value(&SAMPLE.1).unwrap();
        distort(&mut snapshot, &mut seed, rarity);
        match open(snapshot.to_string().as_bytes()) {
            Ok(snapshot) => use_up(&snapshot, &SAMPLE.1),
            Err(problem) => prop_assert!(problem.starts_with("is damaged"), "{problem}"),
        }
    }

    #[test]
    fn a_changed_byte_opens_or_is_refused(place: prop::sample::Index, byte: u8) {
        for mut bytes in [SAMPLE.0.clone(), serde_json::to_vec(&SAMPLE.1).unwrap()] {
            *place.get_mut(&mut bytes) = byte;
            match open(&bytes) {
                Ok(snapshot) => use_up(&snapshot, &SAMPLE.1),
                Err(problem) => prop_assert!(problem.starts_with("is "), "{problem}"),
            }
        }
    }
}
