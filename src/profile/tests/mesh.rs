//! Sums over ranks follow from their coordinates, and hooks of any kind are accounted for.

use super::*;

/// A Python job of four ranks: two replicas, each of two ranks along another axis.
fn mesh(axis: fn(&mut RankCoords) -> &mut u32) -> Job {
    let mut job = Job::of(Source::Python, 1, 4);
    for rank in job.ranks() {
        let mut coords = RankCoords { data: rank / 2, ..RankCoords::default() };
        *axis(&mut coords) = rank % 2;
        job.send(rank, Event::Hello(Hello { coords, ..job.profile.hello(rank).unwrap().clone() }));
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
            let steps = vec![Step { step: 1, loss, samples, tokens, ..Step::default() }];
            job.send(rank, Event::Report(Report { steps, ..Report::default() }.into()));
        }
        let step = &job.profile.steps()[0];
        assert_eq!((step.samples.unwrap(), step.tokens.unwrap(), step.loss.unwrap().0), expected);
    }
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
