use serde_json::json;

use super::*;
use crate::profile::synthetic::{Job, MS, module};

/// `h.1.mlp` takes `extra_ns` longer, and every time varies by `jitter_ns` from step to step.
fn run(extra_ns: u64, jitter_ns: u64) -> Snapshot {
    let mut job = Job::new(1, 1);
    job.train(33, |_, sample| {
        let jitter = sample.step % 3 * jitter_ns;
        *sample.phases.get_mut(&Phase::Forward).unwrap() += extra_ns + jitter;
        for row in &mut sample.modules {
            let on_the_path = [0, 1, 4, 5].contains(&row.module);
            row.time_ns.as_mut().unwrap().forward += jitter + u64::from(on_the_path) * extra_ns;
        }
    });
    job.profile.snapshot()
}

fn change_of<'a>(comparison: &'a Comparison, path: &str) -> &'a ModuleChange {
    comparison.modules.iter().find(|module| module.path == path).unwrap()
}

#[test]
fn the_spread_decides_what_is_noise() {
    for (jitter_ns, within_noise) in [(MS / 10, false), (3 * MS, true)] {
        let comparison = Comparison::new(&run(0, jitter_ns), &run(MS, jitter_ns));
        assert_eq!(comparison.step.unwrap().within_noise, within_noise);
        assert_eq!(change_of(&comparison, "h.1").time.unwrap().within_noise, within_noise);
        assert!(change_of(&comparison, "h.0").time.unwrap().within_noise);
    }
}

#[test]
fn one_slow_step_does_not_move_the_step_time() {
    let (before, mut after) = (run(0, 0), run(0, 0));
    after.steps[20].time_ns *= 1000;
    assert_eq!(Comparison::new(&before, &after).step.unwrap().ratio(), Some(0.0));
}

#[test]
fn the_report_puts_the_largest_first_and_lists_the_settings() {
    let (mut before, mut after) = (run(0, MS / 10), run(20 * MS, MS / 10));
    before.config = Some(json!({"train": {"seed": 0, "micro_batch": 2}}));
    after.config = Some(json!({"train": {"seed": 0, "micro_batch": 4, "note": "\x1b[2J"}}));
    after.modules[2].flops.as_mut().unwrap().backward = 0;
    after.modules[9].info = module("h.3.ffn", 1000, vec![0]);
    insta::assert_snapshot!(report(&Comparison::new(&before, &after), &before, &after));
}

#[test]
fn what_one_side_did_not_measure_is_not_compared() {
    let (before, after) = (run(0, 0), Job::new(1, 1).profile.snapshot());
    let comparison = Comparison::new(&before, &after);
    assert_eq!((comparison.step, change_of(&comparison, "h.0").flops), (None, None));
    assert!(report(&comparison, &before, &after).contains("No module has"));
}
