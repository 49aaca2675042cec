//! `dstop report`, and what `diff` says of losses and settings.

use std::fs;

use crate::support::Sandbox;

#[test]
fn a_report_is_made_from_a_snapshot_or_a_folder_and_holds_no_secret() {
    let sandbox = Sandbox::tiny();
    let mut snapshot = sandbox.train(&["--name", "kept"]);
    sandbox.dstop(&["report", "dstop-runs/kept", "--output", "page.md"]).ok();
    let text = fs::read_to_string(sandbox.path("page.md")).unwrap();
    assert!(text.contains("Finished at step 4") && text.contains("| Loss | 1–4 |"), "{text}");

    let secret = "pass".repeat(4);
    snapshot["log"][0]["text"] = format!("GET https://me:{secret}@example.org/<b>").into();
    fs::write(sandbox.path("old.json"), snapshot.to_string()).unwrap();
    sandbox.dstop(&["report", "old.json"]).ok();
    let page = fs::read_to_string(sandbox.path("report.html")).unwrap();
    assert!(page.contains("example.org/&lt;b&gt;") && !page.contains(&secret));
    assert!(page.contains("transformer.h.3.mlp.c_fc"));

    let refusal = sandbox.dstop(&["report", "old.json", "--output", "end.json"]).fails(2);
    assert!(refusal.contains(".html or .md") && sandbox.json("end.json")["step"] == 4);
}

#[test]
fn diff_names_the_first_step_whose_loss_has_changed() {
    let sandbox = Sandbox::tiny();
    fs::write(sandbox.path("first.json"), sandbox.train(&[]).to_string()).unwrap();
    sandbox.train(&["--set=optimizer.lr=0.05"]);
    let said = sandbox.dstop(&["diff", "first.json", "end.json"]).ok();
    assert!(said.contains("first differ in step 2") && said.contains("optimizer.lr"), "{said}");
}
