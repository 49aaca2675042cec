//! A GPU's kernels, from made-up events.

use super::runs::{self, Mark};
use super::{Schedule, table};
use crate::engine::ffi::profiler::EventKind::{self, *};
use crate::engine::ffi::profiler::{Event, Recording};
use crate::engine::probes::segments::Attribution;
use crate::protocol::Phase;

fn event(kind: EventKind, name: &str, [start_ns, end_ns]: [u64; 2], ids: [u64; 2]) -> Event {
    let [id, operator_id] = ids;
    Event { name: name.into(), kind, start_ns, time_ns: end_ns - start_ns, id, operator_id }
}

/// The step has marks 0 and 1. The host then reads data, and begins the next step.
fn marks() -> [Mark; 4] {
    let marks = [
        (0, 0, Phase::Forward, Some(1)),
        (1, 30, Phase::Backward, Some(2)),
        (2, 60, Phase::Data, None),
        (2, 900, Phase::Forward, Some(1)),
    ];
    marks.map(|(first_operator, start_ns, phase, module)| Mark {
        first_operator,
        start_ns,
        attribution: Attribution::new(phase, None, module),
    })
}

fn recording() -> Recording {
    let events = vec![
        event(Operator, "aten::addmm", [12, 18], [2, 0]),
        event(Operator, "aten::linear", [10, 20], [1, 0]),
        event(Operator, "aten::fft", [40, 50], [3, 0]),
        event(Operator, "aten::linear", [910, 920], [4, 0]),
        // A launch's id may equal an operator's.
        event(Launch, "cudaLaunchKernel", [55, 56], [1, 0]),
        event(Copy, "Memset", [100, 110], [7, 2]),
        event(Kernel, "gemm", [110, 200], [8, 2]),
        event(Kernel, "reduce", [200, 210], [9, 2]),
        event(Kernel, "fft", [250, 300], [10, 3]),
        event(Kernel, "nccl", [280, 400], [1, 0]),
        event(Kernel, "gemm", [930, 990], [11, 4]),
    ];
    Recording { events, flops: vec![Some(1000), None, Some(1000)] }
}

#[test]
fn kernels_belong_to_the_segment_that_queued_them_and_share_their_operators_work() {
    let (recording, marks) = (recording(), marks());
    let runs = runs::of(&recording, &marks, true).unwrap();
    let table = table::of_step(7, &runs, &marks, &(0..2), true);
    let rows = table.kernels.iter().map(|it| (it.module, &*it.name, it.time_ns, it.flops));
    let expected = [
        (Some(1), "Memset", 10, Some(0)),
        (Some(1), "gemm", 90, Some(900)),
        (Some(1), "reduce", 10, Some(100)),
        (Some(2), "fft", 50, None),
        (Some(2), "nccl", 120, None),
    ];
    assert_eq!(Vec::from_iter(rows), expected);
    let spans = table::trace(&runs, &marks, &(0..2), true);
    assert!(spans.len() == 5 && spans.iter().all(|span| span.on_gpu));
}

#[test]
fn a_gap_is_a_time_in_which_no_stream_runs() {
    let (recording, marks) = (recording(), marks());
    let runs = runs::of(&recording, &marks, true).unwrap();
    let table = table::of_step(7, &runs, &marks, &(0..2), true);
    let gaps = table.gaps.iter().map(|it| (it.start_ns, it.time_ns, it.phase, &*it.before));
    let expected = [(300, 530, Phase::Data, "gemm"), (110, 40, Phase::Backward, "fft")];
    assert_eq!(Vec::from_iter(gaps), expected);
    assert_eq!((table.time_ns, table.idle_ns), (830, Some(570)));

    let without_next_step = table::of_step(7, &runs[..5], &marks, &(0..2), true);
    assert_eq!((without_next_step.time_ns, without_next_step.idle_ns), (300, Some(40)));
}

#[test]
fn a_recording_that_lacks_kernels_or_operators_is_no_measurement() {
    let problem = |recording| runs::of(&recording, &marks(), true).err().unwrap().to_string();
    let (mut no_kernels, mut lossy) = (recording(), recording());
    no_kernels.events.truncate(4);
    lossy.flops.push(None);
    assert!(problem(no_kernels).starts_with("CUPTI reported nothing"));
    assert_eq!(problem(lossy), "the profiler lost some operators");
}

#[test]
fn the_first_step_is_profiled_and_then_one_that_is_not_busy() {
    let mut schedule = Schedule::default();
    let due = (1..=20).filter(|step| schedule.is_due([1, 3].contains(step)));
    assert_eq!(Vec::from_iter(due), [1, 4]);
}
