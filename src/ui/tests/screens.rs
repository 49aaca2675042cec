//! What each view looks like.

use ratatui::style::Color;

use super::{Screen, fixture};
use crate::client::feed::Origin;
use crate::error::Failure;
use crate::profile::Snapshot;
use crate::protocol::{Op, Pass, Phase, Progress, State};

pub fn at_both_sizes(
    name: &str,
    snapshot: &Snapshot,
    arrange: impl Fn(&mut Screen) -> &mut Screen,
) {
    let text = |(width, height)| {
        arrange(&mut Screen::of(Origin::Live, snapshot.clone(), width, height)).text()
    };
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, [(80, 24), (160, 48)].map(text).join("\n\n\n"));
    });
}

#[test]
fn every_view() {
    let names = ["modules", "hooks", "timeline", "memory", "metrics", "findings", "log", "config"];
    for (digit, name) in (1..).zip(names) {
        at_both_sizes(name, &fixture::engine(), |screen| screen.press(&digit.to_string()));
    }
}

#[test]
fn a_module_in_detail() {
    let mut snapshot = fixture::engine();
    let head = fixture::module(&mut snapshot, "lm_head");
    head.numerics = Some(fixture::numerics());
    std::sync::Arc::make_mut(&mut head.ops).push(Op {
        name: "aten::_fft_r2c".into(),
        pass: Pass::Forward,
        calls: 4,
        flops: None,
        time_ns: None,
    });
    at_both_sizes("detail", &snapshot, |screen| screen.press("G\r"));
}

#[test]
fn dialogs() {
    let snapshot = fixture::engine();
    at_both_sizes("help", &snapshot, |screen| screen.press("?"));
    at_both_sizes("quit", &snapshot, |screen| screen.press("q"));
    at_both_sizes("choose", &snapshot, |screen| screen.press("jAll"));
    at_both_sizes("generate", &snapshot, |screen| {
        screen.press("iOnce upon\r").answer(0, " a time,\nthere was")
    });
}

#[test]
fn a_python_job_shows_only_what_it_offers() {
    at_both_sizes("python_hooks", &fixture::python(), |screen| screen.press("2"));
    at_both_sizes("python_metrics", &fixture::python(), |screen| screen.press("5"));
    let mut screen = Screen::of(Origin::Live, fixture::python(), 160, 48);
    for absent in
        ["Timeline", "Memory", "loss", "tok/s", "peak", "p pause", "generate", "checkpoint"]
    {
        screen.lacks(absent);
    }
    screen.press("?").lacks("unshard");
}

#[test]
fn loading_and_failure_are_in_the_header() {
    let progress = Progress { label: "downloading".into(), done: 1 << 20, total: Some(4 << 20) };
    let mut screen = Screen::new(Snapshot { progress: Some(progress), ..Snapshot::default() });
    assert!(screen.line_with("downloading").ends_with("━━━━───────────   1.00 MiB of 4.00 MiB"));
    screen.line_with("Waiting for the model");

    let failure = Some(Failure::run("rank 1 was killed\n".repeat(9) + "Lower train.micro_batch."));
    screen.show(Snapshot { state: State::Failed, failure, dropped: 3, ..fixture::engine() });
    for text in ["✗ failed", "✗ rank 1 was killed", "3 samples dropped", "transformer"] {
        screen.line_with(text);
    }
    screen.press("6").line_with("Lower train.micro_batch.");

    let mut stalled = fixture::engine();
    stalled.findings[0].kind = "stall".into();
    screen.show(stalled).line_with("! stalled");
    screen.show(Snapshot { state: State::Finished, ..fixture::engine() }).line_with("■ stopped");
}

#[test]
fn a_long_failure_does_not_hide_the_finding() {
    let failure =
        Some(Failure::run(format!("the job exited\n{}", "torchrun's report\n".repeat(30))));
    let mut failed =
        Snapshot { failure, source: Some(crate::protocol::Source::Python), ..fixture::engine() };
    failed.findings[0].message = "The first cause.".into();
    let mut screen = Screen::new(failed.clone());
    screen.press("6").line_with("The first cause.");
    failed.findings[0].kind = "crash".into();
    screen.show(failed).press("1").lacks("torchrun's report");
}

#[test]
fn unknown_is_a_dash_and_zero_is_a_zero() {
    let mut snapshot = fixture::healthy();
    let head = fixture::module(&mut snapshot, "lm_head");
    (head.flops, head.time_ns) = (None, None);
    let mut screen = Screen::new(snapshot);
    let cells = |line: String| {
        line.split_whitespace()
            .skip_while(|&cell| cell != "38.6M")
            .skip(1)
            .take(4)
            .collect::<String>()
    };
    assert_eq!(cells(screen.line_with("lm_head")), "––––");
    assert_eq!(cells(screen.line_with("wte")), "001.002.00");
}

#[test]
fn a_lane_with_no_measured_waits_is_not_called_busy() {
    let mut snapshot = fixture::engine();
    let rank = &mut snapshot.ranks[0];
    rank.phases.retain(|&phase, _| phase == Phase::Forward);
    rank.timeline.as_mut().unwrap().spans.retain(|span| span.phase == Phase::Forward);
    assert!(Screen::new(snapshot).press("3").line_with("rank 0").ends_with("░░░    –"));
}

#[test]
fn a_baseline_tells_change_from_noise() {
    let mut later = fixture::healthy();
    let head = fixture::module(&mut later, "lm_head");
    head.flops.as_mut().unwrap().backward /= 2;
    head.time_ns.as_mut().unwrap().backward /= 2;
    fixture::module(&mut later, "transformer").time_ns.as_mut().unwrap().forward += 8_000_000;
    let mut screen = Screen::new(fixture::healthy());
    screen.press("b").show(later).line_with("vs step 412");
    assert!(screen.line_with("lm_head").contains("-33%   -33%"));
    assert!(screen.line_with("transformer").contains("=  ~0.5%"));
    screen.press("b").lacks("vs step");
}

#[test]
fn escape_codes_and_wide_characters_stay_text_and_in_line() {
    let mut snapshot = fixture::engine();
    std::sync::Arc::make_mut(&mut fixture::module(&mut snapshot, "lm_head").info).path =
        "注意\x1b[2J".into();
    let mut screen = Screen::new(snapshot);
    let column =
        |line: String| unicode_width::UnicodeWidthStr::width(line.split("38.6M").next().unwrap());
    assert_eq!(column(screen.line_with(r"注意\x1b[2J")), column(screen.line_with("wte")));
    screen.press("7").line_with(r"\x1b[31m注意\x1b[0m");
}

#[test]
fn no_color_leaves_every_word_in_place() {
    let mut screen = Screen::new(fixture::engine());
    for digit in 1..=8 {
        screen.press(&digit.to_string());
        let (coloured, bare) = (screen.draw(true), screen.draw(false));
        assert!(coloured.content.iter().any(|cell| cell.fg != Color::Reset));
        for (coloured, bare) in coloured.content.iter().zip(&bare.content) {
            assert_eq!(
                (bare.symbol(), bare.modifier, bare.fg),
                (coloured.symbol(), coloured.modifier, Color::Reset)
            );
        }
    }
}

#[test]
fn a_baseline_follows_its_modules_when_the_tree_changes() {
    let mut later = Snapshot { modules: fixture::modules(2), ..fixture::healthy() };
    fixture::module(&mut later, "lm_head").flops.as_mut().unwrap().backward /= 2;
    let mut screen = Screen::new(fixture::healthy());
    screen.press("b").show(later).press("G");
    assert!(screen.line_with("lm_head").contains("-33%      ="));
}

#[test]
fn a_large_branch_adds_up_the_operations_of_all_below_it() {
    let screen = Screen::new(Snapshot { modules: fixture::modules(100), ..fixture::engine() });
    let digest = &screen.app.digest;
    // A block has five modules with operations, of 13 GFLOP forward; the head has 20.
    for (path, own, modules, gflop) in [
        ("", false, 501, 1320),
        ("transformer.h", false, 500, 1300),
        ("transformer.h.7", false, 5, 13),
        ("transformer.h.7.attn", true, 1, 1),
    ] {
        let ops = digest.operations(digest.tree.find(path).unwrap(), own);
        let found: Vec<_> =
            ops.iter().map(|op| (op.calls, op.flops.unwrap() / 1_000_000_000)).collect();
        assert_eq!(found, [(8 * modules, 2 * gflop), (4 * modules, gflop)], "{path}");
    }
}
