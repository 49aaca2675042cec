//! What is kept of kernels and of compiled graphs.

use super::*;

fn profiled(step: u64, modules: &[Option<u32>]) -> Event {
    let kernel = |(&module, time_ns)| Kernel {
        module,
        name: "gemm".into(),
        phase: Phase::Forward,
        calls: 1,
        time_ns,
        flops: None,
    };
    let kernels = modules.iter().zip(1..).map(kernel).collect();
    Event::Kernels(Kernels { step, time_ns: 100, idle_ns: Some(10), kernels, ..Kernels::default() })
}

fn places(job: &Job) -> Vec<(u32, Option<String>)> {
    let table = job.profile.snapshot().kernels.unwrap();
    table.kernels.iter().map(|row| (row.rank, row.module.clone())).collect()
}

#[test]
fn one_replica_of_each_stage_is_listed_longest_first() {
    let mut job = Job::new(2, 2);
    job.attach(&["kernels"]);
    job.send(2, profiled(5, &[Some(4)]));
    job.send(0, profiled(5, &[Some(2)]));
    job.send(3, profiled(5, &[None, Some(6), Some(u32::MAX)]));
    let busy = Kernels { unavailable: Some("busy".into()), ..Kernels::default() };
    job.send(1, Event::Kernels(busy.clone()));
    assert_eq!(
        places(&job),
        [(3, None), (3, Some("h.2".into())), (0, Some("h.0".into())), (3, None)]
    );
    let table = job.profile.snapshot().kernels.unwrap();
    assert_eq!((table.time_ns, table.idle_ns, &table.unavailable), (200, Some(20), &None));

    job.send(3, Event::Kernels(busy));
    let table = job.profile.snapshot().kernels.unwrap();
    assert_eq!((&table.ranks[..], table.unavailable.as_deref()), (&[0][..], Some("busy")));
}

#[test]
fn kernels_keep_their_modules_and_go_with_the_last_hook() {
    let mut job = Job::new(1, 1);
    job.attach(&["kernels", "time"]);
    job.send(0, profiled(5, &[Some(2)]));
    job.modules.insert(1, module("embed", 1, vec![0]));
    job.send(0, Event::Modules(job.modules.clone()));
    assert_eq!(places(&job), [(0, Some("h.0".into()))]);
    job.attach(&["time"]);
    assert_eq!(job.profile.snapshot().kernels, None);
    job.attach(&["kernels"]);
    assert_eq!(job.profile.snapshot().kernels, None, "an old table does not come back");
}

#[test]
fn the_lowest_ranks_latest_compilation_is_shown() {
    let mut job = Job::new(1, 3);
    for (rank, compile_ns) in [(2, 1), (1, 2), (1, 3), (2, 4)] {
        job.send(rank, Event::Compilation(Compilation { compile_ns, ..Compilation::default() }));
    }
    assert_eq!(job.profile.snapshot().compilation.unwrap().compile_ns, 3);
}

#[test]
fn huge_lists_are_cut() {
    let mut job = Job::new(1, 1);
    job.attach(&["kernels"]);
    job.send(0, profiled(1, &[None; 30_000]));
    let breaks = vec![GraphBreak { reason: "é".repeat(1001), ..GraphBreak::default() }; 3000];
    job.send(0, Event::Compilation(Compilation { breaks, ..Compilation::default() }));
    job.train(1, |_, sample| sample.modules[0].expert_tokens = vec![u64::MAX; 10_000]);
    let Snapshot { kernels, compilation, modules, .. } = job.profile.snapshot();
    let (kernels, breaks) = (&kernels.unwrap().kernels, &compilation.unwrap().breaks);
    assert_eq!((kernels.len(), kernels[0].time_ns), (20_000, 30_000));
    assert_eq!((breaks.len(), breaks[0].reason.len()), (2000, 2000));
    assert_eq!(modules[0].expert_tokens.len(), 4096);
}
