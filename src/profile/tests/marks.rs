//! Lower bounds and estimates reach every total that they are a part of.

use super::*;

fn marked(snapshot: &Snapshot) -> Vec<&str> {
    snapshot.modules.iter().filter(|row| row.lower_bound).map(|row| &*row.info.path).collect()
}

fn uncounted(module: u32) -> Event {
    let op = Op { name: "fft".into(), pass: Pass::Forward, calls: 1, flops: None, time_ns: None };
    Event::Details(vec![ModuleDetail { module, ops: vec![op], ..ModuleDetail::default() }])
}

#[test]
fn one_ranks_mark_is_on_the_sum() {
    let mut job = Job::new(1, 2);
    job.train(3, |rank, sample| {
        sample.modules[0].lower_bound = rank == 1;
        sample.modules[2].estimated = rank == 0;
    });
    let snapshot = job.profile.snapshot();
    assert_eq!((marked(&snapshot), snapshot.rates.lower_bound), (vec![""], true));
    assert!(snapshot.modules[2].estimated && !snapshot.modules[0].estimated);

    job.train(1, |_, _| {});
    let snapshot = job.profile.snapshot();
    assert!(marked(&snapshot).is_empty() && !snapshot.modules[2].estimated);
    assert!(snapshot.rates.lower_bound, "the mean still holds the earlier steps");
}

#[test]
fn an_uncounted_operation_marks_its_module_and_all_above() {
    let mut job = Job::new(2, 1);
    job.train(3, |_, _| {});
    job.send(1, uncounted(7));
    let snapshot = job.profile.snapshot();
    assert_eq!(marked(&snapshot), ["", "h", "h.2", "h.2.mlp"]);
    assert!(snapshot.rates.lower_bound);

    let mut old = snapshot.clone();
    old.modules.iter_mut().for_each(|row| row.lower_bound = false);
    old.rates.lower_bound = false;
    old.mark_lower_bounds();
    assert_eq!(old, snapshot);

    job.attach(&["time"]);
    let snapshot = job.profile.snapshot();
    assert!(marked(&snapshot).is_empty() && !snapshot.rates.lower_bound, "no figure, no mark");
}

#[test]
fn the_mark_is_that_of_the_step_whose_flops_are_shown() {
    let mut job = Job::of(Source::Python, 1, 2);
    job.train(2, |_, _| {});
    let count = |job: &mut Job, rank, step, lower_bound| {
        let mut sample = job.sample(rank, step);
        sample.phases.clear();
        sample.modules[2].lower_bound = lower_bound;
        job.report(rank, sample);
        row(&job.profile, "h.0").lower_bound
    };
    assert!(!count(&mut job, 0, 3, true), "rank 1 is still at step 2");
    assert!(count(&mut job, 1, 3, false));
    assert!(count(&mut job, 0, 4, false), "rank 1 is still at step 3");
    assert!(!count(&mut job, 1, 4, false));
}
