//! Rules that judge a series of readings or checksums.

use crate::profile::synthetic::{Job, MS};
use crate::protocol::*;

const MIB: u64 = 1 << 20;

fn kinds(job: &Job) -> Vec<String> {
    job.profile.findings().into_iter().map(|finding| finding.kind).collect()
}

/// A job with a reading after every fourth step, of this many MiB on its GPU.
fn with_levels(steps: u64, level: impl Fn(u64) -> u64) -> Job {
    let mut job = Job::new(1, 1);
    for step in (4..=steps).step_by(4) {
        job.train(4, |_, _| {});
        let (allocated, capacity) = (level(step) * MIB, 10_000 * MIB);
        let allocator =
            Some(AllocatorBytes { allocated, peak: allocated, reserved: allocated, capacity });
        job.send(0, Event::Memory(MemoryReading { step, resident: Some(500 * MIB), allocator }));
    }
    job
}

#[test]
fn steady_growth_has_a_rate_and_a_time_left_even_under_noise() {
    let [growth] = &with_levels(400, |step| 1000 + 2 * step).profile.findings()[..] else {
        panic!()
    };
    assert!(
        growth.message.starts_with("Rank 0's GPU memory grows by 2.00 MiB a step"),
        "{growth:?}"
    );
    assert!(growth.message.contains("it runs out in about"));
    assert_eq!(kinds(&with_levels(2000, |step| 1000 + step + step * 7919 % 97)), ["memory_growth"]);
    let late = |step: u64| 1000 + 2 * step.saturating_sub(3700);
    assert_eq!(kinds(&with_levels(4000, late)), ["memory_growth"]);
}

#[test]
fn a_cache_that_has_filled_a_jump_and_a_sawtooth_are_no_growth() {
    let levels: [fn(u64) -> u64; 5] = [
        |step| 1000 + step.min(160) + step.min(340) / 4,
        |step| 1000 + 4 * step.min(320),
        |step| if step > 380 { 3000 } else { 1000 },
        |step| 1000 + 8 * (step % 60),
        |step| 1000 + step / 16,
    ];
    for level in levels {
        assert_eq!(kinds(&with_levels(400, level)), [""; 0]);
    }
}

/// Two replicas whose checksums are functions of the rank and the step.
fn with_checksums(has_ddp: bool, of: impl Fn(u32, u64) -> (f64, u32)) -> Job {
    let mut job = Job::of(Source::Python, 1, 2);
    for (step, rank) in (0..=40).step_by(4).flat_map(|step| [(step, 0), (step, 1)]) {
        let (sum, batch) = of(rank, step);
        let (weights, batch) = (Some([Real(sum), Real(100.0)]), Some(batch));
        job.send(
            rank,
            Event::Checksum(Checksum { step, first_replica: Some(0), has_ddp, weights, batch }),
        );
    }
    job
}

#[test]
fn replicas_that_drift_or_share_batches_are_told_from_those_that_do_not() {
    let own = |rank: u32, step: u64| rank + 2 * step as u32;
    let drifting = |rank, step| (if step > 20 { f64::from(rank) } else { 0.0 }, own(rank, step));
    let [drift] = &with_checksums(false, drifting).profile.findings()[..] else { panic!() };
    assert_eq!(
        drift.message,
        "The weights of rank 1 have differed from rank 0's since a step from 21 to 24."
    );
    let apart = |rank, step| (f64::from(rank), own(rank, step));
    assert_eq!(kinds(&with_checksums(true, apart)), ["replicas_differ"]);
    assert_eq!(kinds(&with_checksums(false, apart)), [""; 0], "an ensemble");
    assert_eq!(kinds(&with_checksums(true, |_, step| (0.0, step as u32))), ["same_data"]);
    assert_eq!(kinds(&with_checksums(true, |_, _| (0.0, 7))), [""; 0], "one synthetic batch");
    assert_eq!(
        kinds(&with_checksums(true, |rank, step| (1e-9 * f64::from(rank), own(rank, step)))),
        [""; 0]
    );
}

#[test]
fn the_engines_slow_steps_are_found_if_they_have_a_period() {
    let with_slow = |is_slow: fn(u64) -> bool| {
        let mut job = Job::new(1, 1);
        job.train(200, |_, sample| {
            let time_ns = if is_slow(sample.step) { 900 * MS } else { 100 * MS };
            sample.phases = [(Phase::Forward, time_ns)].into();
        });
        job.profile.findings()
    };
    assert!(
        with_slow(|step| step % 25 == 0)[0]
            .message
            .starts_with("One step in every 25 takes 800 ms longer")
    );
    assert_eq!(with_slow(|step| [11, 19, 64, 90, 97, 155, 192].contains(&step)), []);
}
