//! Sums over ranks follow from their coordinates, and hooks of any kind are accounted for.

use super::*;

/// A Python job of four ranks: two replicas, each of two ranks along another axis.
fn mesh(axis: fn(&mut RankCoords) -> &mut u32) -> Job {
    let mut job = Job::of(Source::Python, 1, 4);
    for rank in job.ranks() {
        let mut coords = RankCoords { data: rank / 2, ..RankCoords::default() };
        *axis(&mut coords) = rank % 2;
        job.send(rank, Event::Coords(coords));
    }
    job
}

#[test]
fn ranks_that_share_samples_or_tokens_count_them_once() {
    for (mut job, expected) in [
        (mesh(|it| &mut it.tensor), (8, 2000, 1.0)),
        (mesh(|it| &mut it.pipeline), (8, 2000, 1.0)),
        (mesh(|it| &mut it.context), (8, 4000, 1.5)),
        (mesh(|it| &mut it.expert), (16, 4000, 1.5)),
    ] {
        for rank in job.ranks() {
            let (loss, samples, tokens) = (Some(Real(rank.into())), Some(4), Some(1000));
            let padding = Some(250);
            let steps = vec![Step { step: 1, loss, samples, tokens, padding, ..Step::default() }];
            job.send(rank, Event::Report(Report { steps, ..Report::default() }.into()));
        }
        let step = &job.profile.series.steps[0];
        assert_eq!((step.samples.unwrap(), step.tokens.unwrap(), step.loss.unwrap().0), expected);
        assert_eq!(step.padding, Some(expected.1 / 4));
        assert_eq!(job.profile.snapshot().rates.padding_share, Some(0.25));
    }
}

#[test]
fn a_share_that_is_unknown_leaves_the_sum_unknown() {
    let mut job = Job::of(Source::Python, 1, 2);
    for (rank, tokens) in [(0, Some(1000)), (1, None)] {
        let (lr, lrs) = (Some(Real(0.1)), vec![Real(0.1), Real(0.2)]);
        let steps = vec![Step { step: 1, tokens, padding: tokens, lr, lrs, ..Step::default() }];
        job.send(rank, Event::Report(Report { steps, ..Report::default() }.into()));
    }
    let step = &job.profile.series.steps[0];
    assert_eq!((step.tokens, step.padding, step.lrs.len()), (None, None, 2));
}

#[test]
fn flops_add_over_all_ranks_but_a_shared_call_or_token_counts_once() {
    for (mut job, calls, tokens) in [
        (mesh(|it| &mut it.tensor), 16, [2, 20]),
        (mesh(|it| &mut it.context), 16, [6, 40]),
        (mesh(|it| &mut it.expert), 32, [6, 40]),
    ] {
        job.train(2, |rank, sample| sample.modules[2].expert_tokens = vec![rank.into(), 10]);
        let block = row(&job.profile, "h.0");
        assert_eq!((block.calls, block.expert_tokens), (Some(calls), tokens.into()));
        assert_eq!(block.flops.unwrap().forward, 4_000_000);
    }
}

#[test]
fn a_collective_is_the_mean_of_the_ranks_that_call_it() {
    let mut job = mesh(|it| &mut it.tensor);
    job.train(5, |rank, sample| {
        let wait_ns = 100 * u64::from(rank) + 20 * (sample.step % 2);
        let (operation, ranks, calls) = (String::from("all_reduce"), 2, 3);
        let tensor =
            CollectiveTraffic { operation, group: "tp".into(), ranks, calls, bytes: 64, wait_ns };
        let data = CollectiveTraffic { group: "dp".into(), bytes: 4096, ..tensor.clone() };
        sample.collectives = [tensor].into_iter().chain((rank < 2).then_some(data)).collect();
    });
    let rows = job.profile.snapshot().collectives;
    let rows = rows.iter().map(|it| (&*it.group, it.ranks, it.calls, it.bytes, it.wait_ns));
    assert_eq!(Vec::from_iter(rows), [("dp", 2, 3, 4096, 60), ("tp", 2, 3, 64, 160)]);
}

#[test]
fn the_trees_of_a_python_pipeline_make_one_model() {
    let mut job = mesh(|it| &mut it.pipeline);
    // Each stage keeps an empty stand-in for the other's first block.
    let stages = [
        vec![("", 30), ("embed", 10), ("h", 20), ("h.0", 20), ("h.1", 0)],
        vec![("", 45), ("h", 40), ("h.0", 0), ("h.1", 40), ("h.1.mlp", 40), ("head", 5)],
    ];
    for rank in job.ranks().rev() {
        let own = stages[rank as usize % 2].iter().map(|&(path, params)| ModuleInfo {
            type_name: if params == 0 { "Identity" } else { "Block" }.into(),
            ..module(path, params, vec![rank % 2])
        });
        job.send(rank, Event::Modules(own.collect()));
    }
    let rows = job.profile.snapshot().modules;
    let sizes = rows.iter().map(|row| (&*row.info.path, row.info.params));
    let expected = [
        ("", 75),
        ("embed", 10),
        ("h", 60),
        ("h.0", 20),
        ("h.1", 40),
        ("h.1.mlp", 40),
        ("head", 5),
    ];
    assert_eq!(Vec::from_iter(sizes), expected);
    assert!(
        rows.iter().all(|it| it.info.type_name == "Block" && it.info.trainable == it.info.params)
    );
    assert_eq!((&rows[0].info.stages[..], &rows[6].info.stages[..]), (&[0, 1][..], &[1][..]));
}

#[test]
fn a_python_job_may_begin_after_the_step_that_it_resumed_from() {
    let mut job = Job::of(Source::Python, 1, 2);
    let training = Status { state: State::Training, ..Status::default() };
    for rank in job.ranks() {
        job.send(rank, Event::Status(Status { resumed_from: Some(500), ..training.clone() }));
        job.send(rank, Event::Status(training.clone()));
    }
    assert_eq!(job.profile.step, 500);
    job.step = 500;
    let snapshot = job.trained(12).snapshot();
    assert_eq!(
        (snapshot.resumed_from, snapshot.steps[0].step, snapshot.step),
        (Some(500), 501, 512)
    );
    assert_eq!(snapshot.rates.step_ns.unwrap().count, 9, "the warm-up follows the resumption");
    assert_eq!((snapshot.steps[0].tokens, snapshot.findings), (Some(2000), vec![]));
}

#[test]
fn the_parts_of_a_micro_batchs_activations_add_up() {
    for (mut job, expected) in [
        (mesh(|it| &mut it.tensor), 2000),
        (mesh(|it| &mut it.context), 2000),
        (mesh(|it| &mut it.expert), 1000),
    ] {
        job.attach(&["memory"]);
        assert_eq!(row(&job.trained(2), "h.0").memory.unwrap().activations, expected);
    }
}

#[test]
fn a_rank_is_compared_only_with_its_replicas() {
    let stragglers = |slow: &[u32]| {
        let mut job = mesh(|it| &mut it.expert);
        job.train(40, |rank, sample| {
            sample
                .phases
                .insert(Phase::Forward, if slow.contains(&rank) { 90 * MS } else { 20 * MS });
        });
        let findings = job.profile.findings().into_iter();
        findings.filter(|it| it.kind == "straggler").map(|it| it.rank).collect::<Vec<_>>()
    };
    assert_eq!(stragglers(&[1, 3]), [], "one set of experts has more work");
    assert_eq!(stragglers(&[3]), [Some(3)]);
}

#[test]
fn coordinates_keep_their_names_in_json_and_default_to_0() {
    let rank: RankRow = serde_json::from_str(r#"{"stage":1,"replica":2,"expert":3}"#).unwrap();
    assert_eq!(rank.coords, RankCoords { pipeline: 1, data: 2, tensor: 0, context: 0, expert: 3 });
}

#[test]
fn a_new_kind_of_hook_has_its_calls_and_its_cost() {
    let mut job = Job::new(1, 1);
    job.attach(&["energy"]);
    job.train(40, |_, sample| sample.hooks[0].as_mut().unwrap().step_cost_ns = 30 * MS);
    let root = row(&job.profile, "");
    assert_eq!((root.calls, root.flops), (Some(8), None));
    assert!(job.profile.findings()[0].message.starts_with("The energy hooks take 49%"));
}

#[test]
fn dense_samples_after_a_change_do_not_inflate_the_cost_of_hooks() {
    use crate::profile::window::{Tick, Window};
    let ticks = [(1, 900), (2, 900), (100, 0)].map(|(step, time_ns)| Tick {
        step,
        time_ns,
        ..Tick::default()
    });
    let window = Window { ticks: ticks.into(), ..Window::default() };
    assert_eq!(window.mean_over_steps(|tick| tick.time_ns as f64), Some(900.0 / 99.0));
}
