//! How the figures of modules and hooks add up.

use super::*;

#[test]
fn work_adds_over_all_ranks_and_memory_over_stages_only() {
    let mut job = Job::new(2, 3);
    job.attach(&["flops", "time", "memory"]);
    let profile = job.trained(3);
    let (root, block) = (row(&profile, ""), row(&profile, "h.3"));
    assert_eq!(
        root.flops,
        Some(Passes { forward: 12_000_000, backward: 24_000_000, recompute: 0 })
    );
    assert_eq!(block.time_ns.unwrap().forward, 15 * MS);
    assert_eq!((root.info.params, block.calls), (4000, Some(24)));
    assert_eq!(root.memory, Some(Memory { activations: 4000, peak: Some(6000) }));
    assert_eq!(block.memory.unwrap().activations, 1000);
    assert_eq!(block.ranks.iter().map(|on| on.rank).collect::<Vec<_>>(), [1, 3, 5]);
}

#[test]
fn a_group_needs_a_hook_and_a_measurement() {
    let mut job = Job::new(2, 1);
    assert_eq!(forward_flops(&job.profile, ""), None);
    job.train(3, |_, _| {});
    assert_eq!(row(&job.profile, "").memory, None);

    job.attach(&["time"]);
    assert_eq!(forward_flops(&job.profile, ""), None, "gone with no further step");
    assert_eq!(forward_ns(&job.profile, ""), Some(20 * MS), "a paused run keeps the rest");
    assert_eq!(job.profile.snapshot().rates.flops_per_s, None);

    job.attach(&["flops", "time"]);
    assert_eq!(forward_flops(&job.profile, ""), None, "an old figure does not come back");
    job.report(0, job.sample(0, 4));
    assert_eq!(forward_flops(&job.profile, ""), None, "half a sum is no figure");
    job.report(1, job.sample(1, 4));
    assert_eq!(forward_flops(&job.profile, ""), Some(4_000_000));
}

#[test]
fn flops_of_different_steps_are_not_added() {
    let mut job = Job::new(1, 2);
    job.train(2, |_, _| {});
    for (rank, expected) in [(0, 8_000_000), (1, 24_000_000)] {
        let mut sample = job.sample(rank, 3);
        scale(&mut sample, 3);
        job.report(rank, sample);
        assert_eq!(forward_flops(&job.profile, ""), Some(expected));
    }
}

#[test]
fn a_module_that_was_not_called_has_zero() {
    let mut job = Job::new(1, 1);
    job.train(12, |_, _| {});
    job.train(1, |_, sample| {
        sample.modules[0].flops =
            Some(Passes { forward: 3_000_000, backward: 6_000_000, recompute: 0 });
        let block = &mut sample.modules[2];
        (block.calls, block.flops) = (Some(0), Some(Passes::default()));
        block.time_ns = block.flops;
    });
    let block = row(&job.profile, "h.0");
    let zero = Some(Passes::default());
    assert_eq!((block.calls, block.flops, block.time_ns), (Some(0), zero, zero));
}

#[test]
fn times_are_means_of_the_last_32_samples_without_the_warm_up() {
    let mut job = Job::new(1, 1);
    let by_step = |_, sample: &mut Sample| {
        sample.modules[2].time_ns.as_mut().unwrap().forward = 10 * sample.step;
    };
    job.train(3, by_step);
    assert_eq!(forward_ns(&job.profile, "h.0"), Some(25));
    job.train(97, by_step);
    assert_eq!(forward_ns(&job.profile, "h.0"), Some(845));
    assert_eq!(row(&job.profile, "h.0").recent_time_ns.len(), 32);
}

#[test]
fn means_start_again_when_hooks_trainability_or_shapes_change() {
    let changes: [fn(&mut Job); 3] = [
        |job| job.attach(&["time", "flops", "memory"]),
        |job| {
            job.modules[2].trainable = 0;
            job.send(0, Event::Modules(job.modules.clone()));
        },
        |job| job.train(1, |_, sample| scale(sample, 2)),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut job = Job::new(1, 1);
        job.train(20, |_, _| {});
        change(&mut job);
        job.train(2, |_, sample| {
            if index == 2 {
                scale(sample, 2);
            }
            sample.modules[2].time_ns.as_mut().unwrap().forward = 10 * MS;
        });
        assert_eq!(forward_ns(&job.profile, "h.0"), Some(10 * MS), "change {index}");
        assert!(job.profile.snapshot().rates.step_ns.unwrap().count <= 3, "change {index}");
    }
}

#[test]
fn a_hook_on_one_module_leaves_the_history_of_the_others() {
    let mut job = Job::new(1, 1);
    let set_hooks = |job: &mut Job, on_first_block: &[&str]| {
        let of_module = |module: &ModuleInfo| {
            let kinds = if module.path == "h.0" { on_first_block } else { &["flops", "time"] };
            kinds.iter().map(|kind| hook(kind, &module.path, Owner::User)).collect::<Vec<_>>()
        };
        let hooks = job.modules.iter().flat_map(of_module).collect();
        job.send(0, Event::Hooks(hooks));
    };
    let train = |job: &mut Job, steps| {
        job.train(steps, |_, sample| {
            for row in &mut sample.modules {
                let forward = 1000 * u64::from(row.module) + sample.step;
                row.time_ns = Some(Passes { forward, ..Passes::default() });
            }
        });
    };
    let history = |job: &Job, path| row(&job.profile, path).recent_time_ns;
    train(&mut job, 10);

    set_hooks(&mut job, &["flops", "time", "memory"]);
    assert_eq!(history(&job, "h.0"), [2010], "a paused run keeps its figure");
    train(&mut job, 2);
    assert_eq!(history(&job, "h.0"), [2011, 2012]);
    set_hooks(&mut job, &["flops"]);
    train(&mut job, 2);
    assert_eq!(history(&job, "h.0"), [0; 0]);
    set_hooks(&mut job, &["flops", "time"]);
    train(&mut job, 2);
    assert_eq!(history(&job, "h.0"), [2015, 2016]);
    assert_eq!(history(&job, "h.1"), Vec::from_iter(4002..=4016));
    assert_eq!(forward_ns(&job.profile, "h.1"), Some(4009));

    train(&mut job, 20);
    assert_eq!(history(&job, "h.0"), Vec::from_iter(2015..=2036));
    assert_eq!(history(&job, "h.1"), Vec::from_iter(4005..=4036));
}

#[test]
fn with_varying_shapes_the_time_is_that_of_the_flops_shown() {
    let mut job = Job::new(1, 1);
    job.train(20, |_, sample| scale(sample, 1 + sample.step % 3));
    assert_eq!(forward_flops(&job.profile, "h.0"), Some(3_000_000));
    assert_eq!(forward_ns(&job.profile, "h.0"), Some(15 * MS));
    assert_eq!(row(&job.profile, "h.0").recent_time_ns.len(), 19);
}

#[test]
fn differing_trees_merge_by_path() {
    let mut job = Job::of(Source::Python, 1, 2);
    let tree = |own: &str| {
        [("", 7), ("h", 5), (own, 5), ("head", 2)].map(|(path, size)| module(path, size, vec![]))
    };
    job.send(0, Event::Modules(tree("h.0").into()));
    job.send(1, Event::Modules(tree("h.1").into()));
    let rows = job.profile.snapshot().modules;
    let rows: Vec<_> = rows.iter().map(|row| (&*row.info.path, row.info.params)).collect();
    assert_eq!(rows, [("", 12), ("h", 10), ("h.0", 5), ("h.1", 5), ("head", 2)]);
}

#[test]
fn numerics_pool_over_replicas() {
    let mut job = Job::new(1, 2);
    job.attach(&["numerics"]);
    job.train(1, |rank, sample| {
        let value = Real([1.0, 3.0][rank as usize]);
        let output = Distribution { count: 10, mean: value, max_abs: value, ..Default::default() };
        let grad_norm = Some(Real([3.0, 4.0][rank as usize]));
        let numerics = Numerics { output: Some(output), grad_norm, ..Numerics::default() };
        sample.modules[0].numerics = Some(numerics.into());
    });
    let numerics = row(&job.profile, "").numerics.unwrap();
    let output = numerics.output.unwrap();
    assert_eq!((output.count, output.mean.0, output.std.0, output.max_abs.0), (20, 2.0, 1.0, 3.0));
    assert_eq!(numerics.grad_norm, Some(Real(5.0)));
}

#[test]
fn hooks_merge_in_firing_order_and_keep_their_ids() {
    let mut job = Job::new(1, 2);
    job.train(2, |_, _| {});
    let before = job.profile.hook_rows();
    assert_eq!((before.len(), before[0].calls, before[0].cost_ns), (20, Some(32), Some(4000)));
    job.attach(&[]);
    job.attach(&["flops", "time"]);
    let after = job.profile.hook_rows();
    assert!(after.iter().map(|row| row.id).eq(before.iter().map(|row| row.id)));
    assert_eq!(after[0].calls, None);

    let foreign =
        |kinds: &[&str]| kinds.iter().map(|kind| hook(kind, "h", Owner::Foreign)).collect();
    job.send(0, Event::Hooks(foreign(&["a", "c", "c"])));
    job.send(1, Event::Hooks(foreign(&["a", "b", "c"])));
    let kinds: String =
        job.profile.hook_rows().into_iter().map(|row| row.info.kind.clone()).collect();
    assert_eq!(kinds, "abcc", "a hook that is registered twice shows twice");
}
