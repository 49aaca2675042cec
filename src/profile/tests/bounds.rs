//! Long runs and large jobs.

use super::*;
use crate::store::v2::Keyframe;

#[test]
fn a_long_run_levels_off_and_keeps_its_spike() {
    let mut job = Job::new(1, 1);
    let mut size_at = |last: u64| {
        while job.step < last {
            let step = |step| {
                let loss = Some(Real(if step == 777 { 50.0 } else { 3.0 }));
                Step { step, loss, time_ns: MS, ..Step::default() }
            };
            let steps = (job.step + 1..=job.step + 25).map(step).collect();
            job.step += 25;
            let sample = Some(job.sample(0, job.step));
            job.send(0, Event::Report(Report { steps, sample, dropped: 0 }.into()));
            job.send(0, Event::Log("a line".into()));
            job.records.clear();
        }
        serde_json::to_vec(&Keyframe::from(&job.profile)).unwrap().len()
    };
    let (early, late) = (size_at(25_000), size_at(100_000));
    assert!(late < early + early / 20, "{early} then {late} bytes");
    let snapshot = job.profile.snapshot();
    assert_eq!((snapshot.steps.len(), snapshot.steps[999].step), (1000, 100_000));
    assert_eq!(snapshot.history.iter().map(|bucket| bucket.steps).sum::<u64>(), 100_000);
    assert!(snapshot.history.iter().any(|bucket| bucket.loss.unwrap().max == Real(50.0)));
}

#[test]
fn many_ranks_share_one_tree_and_list_only_the_slowest() {
    let mut job = Job::new(4, 128);
    job.train(2, |rank, sample| {
        sample.modules[0].time_ns.as_mut().unwrap().forward += u64::from(rank % 100 == 7);
    });
    let root = row(&job.profile, "");
    assert_eq!((root.flops.unwrap().forward, root.ranks.len()), (512_000_000, 16));
    assert!([7, 207, 507].iter().all(|&slow| root.ranks.iter().any(|on| on.rank == slow)));
    let keyframe = serde_json::to_value(Keyframe::from(&job.profile)).unwrap();
    let lengths = ["trees", "inventories"].map(|key| keyframe[key].as_array().unwrap().len());
    assert_eq!(lengths, [1, 4]);
}

#[test]
fn a_huge_job_keeps_fewer_module_times() {
    let mut window = window::Window::default();
    for _ in 0..40 {
        let tick = window::Tick { times: vec![[6, 0, 0]; 1000], ..Default::default() };
        window.push((0..1000).collect(), tick, 512);
    }
    assert_eq!(window.ticks.iter().filter(|tick| !tick.times.is_empty()).count(), 2);
    assert_eq!(
        (
            window.ticks.len(),
            window.module_times(None).map(|it| it.0).collect::<Vec<_>>()[999].forward
        ),
        (32, 6)
    );
}
