//! `dstop doctor`.

use crate::support::Sandbox;

#[test]
fn a_sound_machine_passes_and_nothing_is_left_behind() {
    let sandbox = Sandbox::new();
    let report = sandbox.dstop(&["doctor"]).ok();
    assert!(report.matches("same losses and FLOPs").count() >= 3, "{report}");
    assert_eq!(sandbox.dir().read_dir().unwrap().count(), 0);
}
