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
    &comparison.modules.iter().find(|(own, _)| own == path).unwrap().1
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

/// 105 steps of 61 ms, some of which also wait this long for data.
fn waiting(milliseconds: u64, waits: impl Fn(u64) -> bool) -> Snapshot {
    let mut job = Job::new(1, 1);
    job.train_sampling_sparsely(105, |_, sample| {
        sample.phases.insert(Phase::Data, if waits(sample.step) { milliseconds * MS } else { 0 });
    });
    job.profile.snapshot()
}

#[test]
fn the_warm_up_and_one_short_delay_do_not_move_the_step_time() {
    let (before, after) = (run(0, 0), waiting(400, |step| step <= 3 || step == 50));
    let comparison = Comparison::new(&before, &after);
    assert_eq!(comparison.step.unwrap().ratio(), Some(0.0));
    assert!(report(&comparison, &before, &after).contains("Left out of B: step 50"));
}

#[test]
fn slow_steps_that_recur_count_in_full() {
    let comparison = Comparison::new(&run(0, 0), &waiting(976, |step| step % 4 == 1));
    let step = comparison.step.unwrap();
    assert_eq!((step.ratio(), step.within_noise), (Some(4.0), false));
    assert_eq!((comparison.phases[0].0, comparison.phases[0].1.after), (Phase::Data, 244 * MS));
    let rare = Comparison::new(&run(0, 0), &waiting(3050, |step| step % 50 == 1));
    assert_eq!(rare.step.unwrap().ratio(), Some(1.0));
    assert!(!rare.step.unwrap().within_noise);
    let once = Comparison::new(&run(0, 0), &waiting(6100, |step| step == 50));
    assert_eq!(once.step.unwrap().ratio(), Some(1.0));
}

#[test]
fn the_report_puts_the_largest_first_and_lists_the_settings() {
    let (mut before, mut after) = (run(0, MS / 10), run(20 * MS, MS / 10));
    before.config = Some(json!({"train": {"seed": 0, "micro_batch": 2}}));
    after.config = Some(json!({"train": {"seed": 0, "micro_batch": 4, "note": "\x1b[2J"}}));
    after.modules[2].flops.as_mut().unwrap().backward = 0;
    after.modules[9].info = module("h.3.ffn", 1000, vec![0]).into();
    insta::assert_snapshot!(report(&Comparison::new(&before, &after), &before, &after));
}

#[test]
fn what_one_side_did_not_measure_is_not_compared() {
    let (before, after) = (run(0, 0), Job::new(1, 1).profile.snapshot());
    let comparison = Comparison::new(&before, &after);
    assert_eq!((comparison.step, change_of(&comparison, "h.0").flops), (None, None));
    assert!(report(&comparison, &before, &after).contains("No module has"));
}

#[test]
fn lower_bounds_and_estimates_are_not_compared_as_exact() {
    let (before, mut after) = (run(0, 0), run(MS, 0));
    let block = &mut after.modules[4];
    (block.lower_bound, block.estimated) = (true, true);
    block.flops.as_mut().unwrap().backward = 500_000;
    let text = report(&Comparison::new(&before, &after), &before, &after);
    let row = text.lines().find(|line| line.starts_with("h.1 ")).unwrap();
    assert!(row.contains(" 15.0 ms  ~16.0 ms") && row.ends_with("counted FLOPs -50.0%"), "{text}");
    assert!(text.contains("The FLOPs of 1 module are lower bounds"), "{text}");
}
