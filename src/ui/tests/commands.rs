//! Keys that reach the run, and the ways out.

use super::{Screen, fixture};
use crate::client::feed::{Origin, Update};
use crate::error::Failure;
use crate::profile::Snapshot;
use crate::protocol::{Command, Generate, State};
use crate::ui::Exit;
use crate::ui::state::{App, Effect, Role};

const CTRL_C: &str = "\x03";

fn attach(kind: &str, pattern: &str) -> Command {
    Command::Attach { kind: kind.into(), pattern: pattern.into() }
}

fn detach(kind: &str, pattern: &str) -> Command {
    Command::Detach { kind: kind.into(), pattern: pattern.into() }
}

#[test]
fn hook_keys_act_on_the_selected_subtree() {
    let mut screen = Screen::new(fixture::engine());
    assert_eq!(screen.press("gd").commands(), [detach("all", "**")]);
    let kinds = ["flops", "time", "memory", "numerics"];
    assert_eq!(screen.press("GamN").commands(), kinds.map(|kind| attach(kind, "lm_head.**")));
    assert_eq!(screen.press("All\t\x15*.h.*\tl\r").commands(), [detach("memory", "*.h.*")]);
}

#[test]
fn a_command_is_pending_then_done_or_refused() {
    let mut screen = Screen::new(fixture::engine());
    screen.press("a").answer(0, "flops on").line_with("… pending attach flops, time **");
    screen.answer(1, "time on").line_with("✓ done flops on; time on");
    while screen.app.awaits_tick() {
        screen.app.tick();
    }
    screen.lacks("done");

    screen
        .press("Fc")
        .app
        .receive(Update::Reply { ticket: 2, outcome: Err(Failure::usage("nothing would train")) });
    screen.answer(3, "saved").line_with("✗ refused freeze **: nothing would train");
    assert!(!screen.app.awaits_tick(), "a refusal waits for a key");
    screen.press("p").app.receive(Update::Closed);
    screen.line_with("✗ refused pause: the run ended first");
    screen.line_with("disconnected");
}

#[test]
fn toggles_follow_the_state_of_the_run() {
    let mut screen = Screen::new(fixture::engine());
    let pattern = || "lm_head.**".to_owned();
    assert_eq!(
        screen.press("1GFp2u").commands(),
        [Command::Freeze { pattern: pattern() }, Command::Pause, Command::Unshard]
    );
    let mut changed = Snapshot { state: State::Paused, unsharded: true, ..fixture::engine() };
    std::sync::Arc::make_mut(&mut fixture::module(&mut changed, "lm_head").info).trainable = 0;
    screen.show(changed).line_with("ZeRO-3 unsharded");
    assert_eq!(
        screen.press("1GFp2u").commands(),
        [Command::Unfreeze { pattern: pattern() }, Command::Resume, Command::Reshard]
    );
    screen.press("1").line_with("lm_head=*");
}

#[test]
fn a_hook_that_is_switched_off_stays_in_place_to_be_switched_on() {
    let mut screen = Screen::new(fixture::engine());
    assert_eq!(screen.press("2jjj ").commands(), [detach("time", "transformer")]);
    let mut without = fixture::engine();
    without.hooks.remove(3);
    assert!(screen.show(without).line_with("○ time off").contains("transformer"));
    assert_eq!(screen.press(" ").commands(), [attach("time", "transformer")]);
    screen.show(fixture::engine()).lacks("○ time");
    assert_eq!(screen.app.inventory.cursor.at(), 3);
}

#[test]
fn nothing_is_sent_that_the_source_does_not_take() {
    let mut screen = Screen::new(fixture::python());
    assert_eq!(screen.press("pnctiFmN2u ").commands(), []);
    screen.line_with("never removes");
    let mut finished = Screen::new(Snapshot { state: State::Finished, ..fixture::engine() });
    assert_eq!(finished.press("adpncti").commands(), []);
}

#[test]
fn generate_takes_its_settings_from_the_panel() {
    let mut screen = Screen::new(fixture::engine());
    let request = Generate {
        prompt: "q? é".into(),
        tokens: 64,
        temperature: 1.0,
        sharded: true,
        chat: false,
    };
    assert_eq!(screen.press("iq? é\tl\th\tl\r").commands(), [Command::Generate(request)]);
}

#[test]
fn a_snapshot_goes_to_the_run_folder_but_a_recording_cannot_choose_the_place() {
    for (origin, expected) in [
        (Origin::Live, "dstop-runs/tune/snapshot-412.json"),
        (Origin::Recording, "snapshot-412.json"),
    ] {
        let effects = Screen::of(origin, fixture::engine(), 80, 24).press("w").app.take_effects();
        assert!(
            matches!(&effects[..], [Effect::Write { file, .. }] if file.to_str() == Some(expected))
        );
    }
}

#[test]
fn quitting_asks_only_while_training_runs() {
    let exit = |exit| vec![Effect::Exit(exit)];
    let mut screen = Screen::new(fixture::engine());
    assert_eq!(screen.press("q\x1b").app.take_effects(), []);
    assert_eq!(screen.press("ql").app.take_effects(), exit(Exit::LeftRunning));

    let mut screen = Screen::new(fixture::engine());
    assert_eq!(screen.press("qs").commands(), [Command::Stop]);
    assert_eq!(screen.answer(0, "").app.take_effects(), exit(Exit::Ended));

    let mut screen = Screen::new(fixture::engine());
    screen.show(Snapshot { state: State::Finished, ..fixture::engine() });
    assert_eq!(screen.app.take_effects(), [], "the screen outlives the run");
    assert_eq!(screen.press("q").app.take_effects(), exit(Exit::Ended));
}

#[test]
fn ctrl_c_stops_then_aborts_from_any_dialog_but_a_visitor_only_leaves() {
    let mut screen = Screen::new(fixture::engine());
    assert_eq!(screen.press("i").press(CTRL_C).commands(), [Command::Stop]);
    assert_eq!(screen.press(CTRL_C).app.take_effects(), [Effect::Exit(Exit::Abort)]);

    screen.app = App::new(Origin::Live, Role::Visitor, crate::ui::views::VIEWS);
    screen.show(fixture::engine());
    assert_eq!(screen.press(CTRL_C).app.take_effects(), [Effect::Exit(Exit::LeftRunning)]);
}
