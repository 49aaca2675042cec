//! How a Python job that has gone wrong looks.

use super::screens::at_both_sizes;
use super::{Screen, fixture};
use crate::client::feed::Origin;
use crate::profile::{Snapshot, StackGroup};
use crate::protocol::*;

fn frame(file: &str, line: u32, function: &str) -> Frame {
    Frame { file: file.into(), line, function: function.into() }
}

/// Rank 1 of 4 loops in a module, on GPUs whose memory has been growing.
fn stuck() -> Snapshot {
    let torch = |file: &str| format!("/env/lib/python3.12/site-packages/torch/{file}");
    let looping = vec![
        frame("/project/train.py", 88, "<module>"),
        frame(&torch("nn/modules/module.py"), 1790, "_call_impl"),
        frame("/project/model.py", 41, "forward"),
    ];
    let waiting = vec![
        frame("/project/train.py", 89, "<module>"),
        frame(&torch("autograd/graph.py"), 869, "_engine_run_backward"),
    ];
    let point = |phase, module| StepPoint { step: Some(413), phase: Some(phase), module };
    let reading = |step: u64| MemoryReading {
        step,
        resident: Some(3 << 30),
        allocator: Some(AllocatorBytes {
            allocated: (20 << 30) + (step << 25),
            peak: 61 << 30,
            reserved: 64 << 30,
            capacity: 80 << 30,
        }),
    };
    let mut job = fixture::engine();
    job.source = Some(Source::Python);
    job.modules.iter_mut().for_each(|module| module.memory = None);
    job.ranks.iter_mut().for_each(|rank| rank.memory = Some(reading(412)));
    job.memory = (1..=103).map(|quarter| reading(4 * quarter)).collect();
    let lines = ["    def forward(self, x):", "        while not self.ready:", "            pass"];
    let stall = Finding {
        kind: "stall".into(),
        severity: Severity::Error,
        module: Some("lm_head".into()),
        rank: Some(1),
        source: Some("/project/model.py:41".into()),
        message: "Rank 1 has not moved for 14.0 s, in step 413: it computes at model.py:41.".into(),
        remedy: Some("Look for a loop that never ends there.".into()),
        stack: looping.clone(),
        excerpt: Some(Excerpt { first_line: 40, line: 41, lines: lines.map(String::from).into() }),
        ..Finding::default()
    };
    job.findings = vec![stall, Finding { past: true, ..job.findings[0].clone() }];
    let group = StackGroup { still_ns: 14_000_000_000, ..StackGroup::default() };
    job.stacks = vec![
        StackGroup {
            ranks: vec![1],
            point: point(Phase::Forward, Some("lm_head".into())),
            frames: looping,
            code: Some("while not self.ready:".into()),
            ..group.clone()
        },
        StackGroup {
            ranks: vec![0, 2, 3],
            point: point(Phase::Reduce, None),
            waiting: Some("all_reduce #826 of group default".into()),
            frames: waiting,
            ..group
        },
    ];
    job.hot_lines = vec![HotLine {
        phase: Phase::Other,
        source: frame("/project/train.py", 93, "<module>"),
        innermost: frame("/usr/lib/python3.12/json/encoder.py", 258, "iterencode"),
        time_ns: 40_000_000,
    }];
    job
}

#[test]
fn the_finding_the_stacks_and_the_memory() {
    for (name, key) in [("stuck_findings", "6"), ("stuck_stacks", "9"), ("stuck_memory", "4")] {
        at_both_sizes(name, &stuck(), |screen| screen.press(key));
    }
}

#[test]
fn the_worst_finding_is_one_line_on_every_other_view() {
    let mut screen = Screen::of(Origin::Live, stuck(), 80, 24);
    for key in ["1", "2", "3", "4", "5", "7", "8", "9"] {
        screen.press(key).line_with("✗ stall · rank 1 · lm_head · model.py:41");
        screen.line_with("! stalled");
    }
    let mut healed = stuck();
    healed.findings.remove(0);
    screen.show(healed);
    screen.lacks("stall");
    screen.lacks("large bubble");
}

#[test]
fn a_finding_opens_its_module_with_its_lines_in_view() {
    let mut screen = Screen::new(stuck());
    screen.press("6\r").line_with("while not self.ready:");
    screen.line_with("params 38.6M");
    screen.press("h").lacks("while not self.ready:");
}
