//! Keys that change only what is shown.

use super::{ESC, Screen, fixture};
use crate::client::feed::{Origin, Update};
use crate::profile::{LogLine, Snapshot};
use crate::protocol::ClientRequest;
use crate::ui::state::Effect;

#[test]
fn the_selection_follows_its_path() {
    let mut screen = Screen::new(fixture::engine());
    screen.select("transformer.h.2.mlp").press("s");
    let mut slower = fixture::engine();
    fixture::module(&mut slower, "transformer.h.2").time_ns.as_mut().unwrap().forward *= 2;
    let before = screen.app.outline.cursor.at();
    assert_eq!(screen.show(slower.clone()).selected(), "transformer.h.2.mlp");
    assert!(screen.app.outline.cursor.at() < before);

    slower.modules.retain(|module| !module.info.path.contains("mlp"));
    assert_eq!(screen.show(slower).selected(), "transformer.h.2");
}

#[test]
fn arrows_fold_and_depth_keys_open_whole_levels() {
    let mut screen = Screen::new(fixture::engine());
    screen.select("transformer.h.0.attn.c_attn");
    assert_eq!(screen.press("hhh").selected(), "transformer.h.0");
    screen.lacks("c_attn");
    assert_eq!(screen.press("l").selected(), "transformer.h.0.ln_1");
    assert_eq!(screen.press("------").app.outline.rows.len(), 1);
    let sizes = [(); 6].map(|()| screen.press("+").app.outline.rows.len());
    assert_eq!(sizes, [3, 5, 9, 21, 41, 41]);
}

#[test]
fn a_filter_finds_folded_modules_and_keeps_the_selection_when_cleared() {
    let mut screen = Screen::new(fixture::healthy());
    assert_eq!(screen.press("/gelu\rG").selected(), "transformer.h.3.mlp.act");
    screen.line_with("/gelu (4)");
    screen.lacks("lm_head");
    assert_eq!(screen.press(ESC).selected(), "transformer.h.3.mlp.act");
    screen.press("/*.h.*\r").line_with("(4)");
    screen.press("/q").line_with("No module matches");
}

#[test]
fn self_figures_add_up_to_the_root_even_past_an_unhooked_module() {
    let mut snapshot = fixture::engine();
    fixture::module(&mut snapshot, "transformer.h").time_ns = None;
    let whole = snapshot.modules[0].time_ns.unwrap().total();
    let mut screen = Screen::new(snapshot);
    let own = screen.app.digest.sheet(true).modules.iter().filter_map(|figures| figures.total_ns());
    assert_eq!(own.sum::<u64>(), whole);
    assert_eq!(screen.press("xs").selected(), "lm_head");
    assert_eq!(screen.press("SG").selected(), "transformer.h", "the unknown stays last");
}

#[test]
fn enter_opens_the_module_of_a_hook_or_finding_and_escape_returns() {
    let mut screen = Screen::new(fixture::engine());
    screen.press("6\r").line_with("lm_head Linear tied");
    assert_eq!((screen.press(ESC).app.view.name, screen.app.detail), ("Findings", false));
    screen.press("2/h.3.mlp.act\r\r").line_with("transformer.h.3.mlp.act GELU shared");
}

#[test]
fn views_that_are_not_offered_are_passed_over() {
    let mut screen = Screen::new(fixture::python());
    assert_eq!(screen.press("3").app.view.name, "Modules");
    assert_eq!(screen.press("\t\t").app.view.name, "Metrics");
}

#[test]
fn a_frozen_view_catches_up_when_released() {
    let mut screen = Screen::new(fixture::engine());
    screen.press("f").show(Snapshot { step: 500, ..fixture::engine() }).line_with("step 412/");
    screen.line_with("view frozen");
    screen.press("f").line_with("step 500/");
}

#[test]
fn the_log_follows_until_scrolled_back() {
    let log = |lines: std::ops::Range<u32>| Snapshot {
        log: lines.map(|n| LogLine { text: format!("line {n}."), ..LogLine::default() }).collect(),
        ..fixture::engine()
    };
    let mut screen = Screen::new(log(0..100));
    screen.press("7").show(log(10..110)).line_with("line 109.");
    screen.press("k").show(log(50..150)).line_with("line 108.");
    screen.press("G").line_with("line 149.");
}

#[test]
fn the_timeline_zooms_and_pans() {
    let mut screen = Screen::new(fixture::engine());
    assert!(!screen.press("3++").line_with("rank 0").contains("B1"));
    assert!(!screen.press(&"l".repeat(20)).line_with("rank 0").contains("F0"));
    assert!(screen.line_with("rank 0").contains("reduce"));
}

#[test]
fn replay_keys_add_up_before_the_answer_and_play_stops_at_the_end() {
    let mut screen = Screen::of(Origin::Recording, fixture::engine(), 80, 24);
    let seeks = |frames: &[usize]| {
        Vec::from_iter(frames.iter().map(|&f| Effect::Send(ClientRequest::Seek(f))))
    };
    screen.app.receive(Update::Position { frame: 49, frames: 50 });
    assert_eq!(screen.press("][[{<>[ad").app.take_effects(), seeks(&[48, 47, 42, 0, 49, 48]));
    screen.app.receive(Update::Position { frame: 48, frames: 50 });
    screen.press("p").app.tick();
    screen.app.tick();
    assert_eq!(screen.app.take_effects(), seeks(&[49]));
    screen.app.receive(Update::Position { frame: 49, frames: 50 });
    assert!(screen.app.tick() && !screen.app.awaits_tick());
    screen.line_with("replay 50/50");
}

#[test]
fn the_tree_starts_as_deep_as_fits_but_always_shows_the_layers() {
    for (blocks, height, overflows) in [(4, 24, false), (6, 48, false), (32, 24, true)] {
        let snapshot = Snapshot { modules: fixture::modules(blocks), ..fixture::healthy() };
        let mut screen = Screen::of(Origin::Live, snapshot, 80, height);
        screen.line_with("h.3");
        assert_eq!(!screen.text().contains("lm_head"), overflows, "{blocks} blocks");
    }
}
