use crate::profile::synthetic::{Job, MS};
use crate::protocol::{Event, Finding, Passes, Phase, RunInfo, Sample, Source};

fn after(mut job: Job, change: impl FnMut(u32, &mut Sample)) -> Vec<Finding> {
    job.train(40, change);
    job.profile.findings()
}

#[track_caller]
fn the_only(findings: Vec<Finding>, kind: &str) -> Finding {
    assert_eq!(findings.iter().map(|finding| &finding.kind).collect::<Vec<_>>(), [kind]);
    findings[0].clone()
}

fn add(sample: &mut Sample, phase: Phase, milliseconds: u64) {
    *sample.phases.entry(phase).or_default() += milliseconds * MS;
}

/// Evenly spread over 0 to 1, and the same in every run.
fn noise(seed: u64) -> f64 {
    xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes()) as f64 / u64::MAX as f64
}

fn configured(stages: u32, replicas: u32, run: RunInfo) -> Job {
    let mut job = Job::new(stages, replicas);
    job.tell(Event::Run(run));
    job
}

#[test]
fn a_healthy_run_on_a_busy_machine_never_shows_one() {
    let mut job = Job::new(2, 2);
    let mut seed = 0;
    for step in 0..500 {
        job.loss = 1.0 + 4.0 * 0.99f64.powi(step) + 0.3 * noise(seed);
        job.train(1, |_, sample| {
            for phase in [Phase::Forward, Phase::Backward, Phase::Gather, Phase::Idle, Phase::Data]
            {
                seed += 1;
                add(sample, phase, (40.0 * noise(seed).powi(3)) as u64);
            }
        });
        assert_eq!(job.profile.findings(), [], "step {step}");
    }
}

#[test]
fn a_straggler_is_named_and_forgotten_once_it_recovers() {
    let mut job = Job::new(2, 2);
    let slow = |rank, sample: &mut Sample| {
        add(
            sample,
            if rank == 3 { Phase::Forward } else { Phase::Gather },
            15 * u64::from(rank % 2),
        );
    };
    job.train(4, slow);
    assert_eq!(job.profile.findings(), [], "too early to tell");
    job.train(12, slow);
    let finding = the_only(job.profile.findings(), "straggler");
    assert_eq!(finding.rank, Some(3));
    assert!(finding.message.contains("45.0 ms a step, 1.5 times the 30.0 ms"), "{finding:?}");
    job.train(8, |_, _| {});
    assert_eq!(job.profile.findings(), []);
}

#[test]
fn a_python_straggler_shows_though_the_others_wait_inside_backward() {
    let findings = after(Job::of(Source::Python, 1, 3), |rank, sample| {
        add(sample, if rank == 1 { Phase::Forward } else { Phase::Backward }, 20);
    });
    let finding = the_only(findings, "straggler");
    assert!(finding.rank == Some(1) && !finding.remedy.unwrap().contains("train."));
}

#[test]
fn a_module_that_is_most_of_the_model_is_blamed_only_if_it_alone_is_slow() {
    let blamed = |rest_factor: u64| {
        let findings = after(Job::of(Source::Python, 1, 2), |rank, sample| {
            let (large, rest) = if rank == 1 { (80, 4 * rest_factor) } else { (16, 4) };
            let root = large + rest;
            sample.phases.insert(Phase::Forward, root * MS);
            for (row, milliseconds) in [(0, root), (1, root), (2, large)] {
                let time = Passes { forward: milliseconds * MS, ..Passes::default() };
                sample.modules[row].time_ns = Some(time);
            }
        });
        the_only(findings, "straggler").module
    };
    assert_eq!([blamed(1), blamed(5)], [Some("h.0".into()), None]);
}

#[test]
fn unbalanced_stages_name_the_costliest_layer() {
    let slower_by = |milliseconds| {
        after(Job::new(2, 2), |rank, sample| {
            add(sample, if rank % 2 == 1 { Phase::Forward } else { Phase::Idle }, milliseconds);
            sample.modules[2].time_ns.as_mut().unwrap().forward += milliseconds * MS;
        })
    };
    assert_eq!(slower_by(6), []);
    let finding = the_only(slower_by(30), "unbalanced_stages");
    assert!(finding.message.starts_with("Stage 1 computes for 60.0 ms a step, 2.0 times"));
    assert_eq!(finding.module.as_deref(), Some("h.2"));
    assert!(finding.remedy.unwrap().contains("parallel.split"));
}

#[test]
fn a_bubble_is_large_when_schedule_and_measurement_agree() {
    let with = |micro_batches, idle| {
        let run = RunInfo { micro_batches: Some(micro_batches), ..RunInfo::default() };
        after(configured(4, 1, run), |_, sample| add(sample, Phase::Idle, idle))
    };
    assert_eq!((with(16, 16), with(3, 1)), (vec![], vec![]));
    let finding = the_only(with(3, 16), "large_bubble");
    assert!(finding.message.contains("idle for 50%") && finding.message.contains("leaves 50%"));
    assert!(finding.remedy.unwrap().contains("12 micro-batches"));
}

#[test]
fn slow_gathers_get_the_remedy_that_fits_the_config() {
    let with = |reshard: &str, milliseconds| {
        let config = Some(serde_json::json!({"parallel": {"reshard": reshard}}));
        let job = configured(1, 2, RunInfo { config, ..RunInfo::default() });
        after(job, |_, sample| add(sample, Phase::Gather, milliseconds))
    };
    assert_eq!(with("layer", 10), []);
    assert!(the_only(with("layer", 40), "slow_gathers").remedy.unwrap().contains("reshard"));
    assert!(the_only(with("step", 40), "slow_gathers").remedy.unwrap().contains("zero = 2"));
}

/// Rank 1 waits for 61 ms, as long as a step's work, for each step of the period.
fn waits_once_in(period: u64, phase: Phase) -> impl Fn(u32, &mut Sample) {
    move |rank, sample| {
        let due = rank == 1 && sample.step % period == 1 % period;
        add(sample, phase, if due { 61 * period } else { 0 });
    }
}

#[test]
fn waiting_on_data_is_judged_by_total_time() {
    assert_eq!(
        the_only(after(Job::new(1, 2), waits_once_in(1, Phase::Data)), "waiting_on_data").message,
        "Rank 1 waits for its data for 50% of the step."
    );
    let slight = after(Job::new(1, 2), |_, sample| {
        add(sample, Phase::Data, if sample.step % 4 == 1 { 40 } else { 0 });
    });
    assert_eq!(slight, []);
}

#[test]
fn a_slow_step_that_recurs_is_seen_though_it_is_never_sampled() {
    for (phase, kind) in [(Phase::Data, "waiting_on_data"), (Phase::Forward, "straggler")] {
        for period in [4, 20, 120] {
            let mut job = Job::new(1, 2);
            job.train_sampling_sparsely(20 * period, waits_once_in(period, phase));
            for _ in 0..4 {
                job.train_sampling_sparsely(period / 4, waits_once_in(period, phase));
                assert_eq!(the_only(job.profile.findings(), kind).rank, Some(1), "{period}");
            }
        }
    }
}

#[test]
fn a_slow_start_and_a_few_long_steps_never_raise_one() {
    for phase in [Phase::Data, Phase::Forward, Phase::Gather] {
        let mut job = Job::new(1, 2);
        for _ in 0..150 {
            job.train(1, |rank, sample| {
                let slow = [1, 2, 3, 40, 90].contains(&sample.step);
                let affected = rank == 1 || phase == Phase::Gather;
                add(sample, phase, if slow && affected { 30_000 } else { 0 });
            });
            assert_eq!(job.profile.findings(), [], "{phase:?} at step {}", job.step);
        }
    }
}

#[test]
fn waiting_that_has_ended_is_forgotten() {
    let mut job = Job::new(1, 2);
    job.train(100, |_, sample| add(sample, Phase::Data, 1000));
    the_only(job.profile.findings(), "waiting_on_data");
    job.train(120, |_, _| {});
    assert_eq!(job.profile.findings(), []);
}

#[test]
fn a_costly_hook_is_named_by_kind_until_it_is_detached() {
    let mut job = Job::new(1, 1);
    job.attach(&["flops", "numerics"]);
    job.train(12, |_, sample| sample.hooks[1].as_mut().unwrap().step_cost_ns = 2 * MS);
    assert_eq!(job.profile.findings(), []);
    job.train(32, |_, sample| sample.hooks[1].as_mut().unwrap().step_cost_ns = 12 * MS);
    let finding = the_only(job.profile.findings(), "costly_hook");
    assert_eq!(finding.message, "The numerics hooks take 20% of the step.");
    job.attach(&["flops"]);
    assert_eq!(job.profile.findings(), []);
}

#[test]
fn a_run_that_is_first_seen_at_a_loss_of_zero_has_no_spike_in_its_last_digits() {
    let mut job = Job::new(1, 1);
    for loss in [0.0, 1e-45, 0.0, 1e-9, 0.0, 1e-5] {
        job.loss = loss;
        job.train(25, |_, _| {});
    }
    assert_eq!(job.profile.findings(), []);
}

#[test]
fn a_loss_spike_stands_out_from_the_noise_and_from_the_start() {
    let with = |level: f64, spread: f64, spike: f64| {
        let mut job = Job::new(1, 1);
        for step in 1..=120 {
            job.loss = match step {
                1 => 5.0,
                100 => spike,
                _ => level + spread * noise(step),
            };
            job.train(1, |_, _| {});
        }
        job.profile.findings()
    };
    assert_eq!(with(3.0, 2.0, 5.5), [], "within the noise");
    assert_eq!(with(0.01, 0.001, 0.1), [], "small beside the first loss");
    assert_eq!(with(3.0, 0.1, f64::NAN), [], "the engine reports these itself");
    let message = the_only(with(3.0, 0.1, 4.5), "loss_spike").message;
    assert!(message.contains("4.500 at step 100") && message.contains("come down"), "{message}");
}
