//! The command line, where no run is needed.

use crate::support::Sandbox;

#[test]
fn bare_dstop_prints_short_help() {
    let help = Sandbox::new().dstop(&[]).ok();
    assert!(help.contains("dstop demo") && help.lines().count() < 15, "{help}");
}

#[test]
fn slips_are_usage_errors_with_a_remedy() {
    let sandbox = Sandbox::new();
    for (args, remedy) in [
        (&["atach"][..], "did you mean `attach`?"),
        (&["--headless", "demo"], "flags go after the command"),
        (&["ctrl", "x", "hooks"], "did you mean `ctl`?"),
        (&["train.py", "--lr", "3"], "`dstop run -- python train.py`"),
        (&["train", "train.toml"], "did you mean `dstop train.toml`?"),
        (&["--headless"], "name a config"),
        (&["demo", "--name", "../up"], "a name has at most"),
        (&["ctl", "x", "pase"], "pause"),
        (&["ctl", "x", "snapshot", "no/such/file.json"], "make it first"),
        (&["ctl", "x", "trace", "."], "it is a folder"),
        (&["ctl", "x", "generate", "a", "--temperature", "nan"], "0 or more"),
        (&["attach", "x"], "needs a terminal"),
    ] {
        let message = sandbox.dstop(args).fails(2);
        assert!(message.contains(remedy), "{args:?}: {message}");
    }
    assert!(!sandbox.path("dstop-runs").exists());
}

#[test]
fn without_a_run_there_is_nothing_to_list_or_control() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.dstop(&["ls"]).ok(), "");
    assert!(sandbox.dstop(&["attach"]).fails(1).contains("no live runs"));
    assert!(sandbox.dstop(&["ctl", "resume", "stop"]).fails(1).contains("is named `resume`"));
    let message = sandbox.dstop(&["ctl", "\x1b[2Jx", "hooks"]).fails(1);
    assert!(message.contains(r"no live run is named `\x1b[2Jx`"), "{message}");
}

#[test]
fn completions_and_the_man_page_cover_the_verbs() {
    let sandbox = Sandbox::new();
    for args in
        [&["completions", "bash"][..], &["completions", "zsh"], &["completions", "fish"], &["man"]]
    {
        let text = sandbox.dstop(args).ok();
        assert!(text.contains("unshard") && text.contains("headless"), "{args:?}");
    }
}
