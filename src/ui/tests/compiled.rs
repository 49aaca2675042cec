//! How a compiled and split Python job looks.

use super::screens::at_both_sizes;
use super::{Screen, fixture};
use crate::profile::{KernelTable, Snapshot, StackGroup};
use crate::protocol::{Command, RunInfo};

#[test]
fn every_view_that_differs() {
    let views = ["modules", "timeline", "metrics", "kernels", "compile"];
    for (name, key) in views.into_iter().zip(["1", "3", "5", "0", "C"]) {
        at_both_sizes(&format!("compiled_{name}"), &fixture::compiled(), |it| it.press(key));
    }
    at_both_sizes("compiled_detail", &fixture::compiled(), |it| it.select("h.0.mlp").press("\r"));
}

#[test]
fn every_tab_has_a_name_at_80_columns() {
    let mut job = fixture::compiled();
    (job.stacks, job.findings) = (vec![StackGroup::default()], fixture::engine().findings);
    job.memory = vec![Default::default()];
    let mut screen = Screen::new(job);
    for key in "1234567890C".chars() {
        let tabs = screen.press(&key.to_string()).line_with("Log");
        assert!(["Mod", "Sta", "Ker", "Com"].iter().all(|name| tabs.contains(name)), "{tabs}");
    }
}

#[test]
fn a_job_without_graphs_or_kernels_has_no_tabs_for_them() {
    for snapshot in [fixture::engine(), Snapshot::default()] {
        let mut screen = Screen::new(snapshot);
        assert_eq!(screen.press("0C").app.view.name, "Modules");
    }
}

#[test]
fn kernels_are_switched_by_a_key_and_say_why_there_are_none() {
    let mut screen = Screen::new(Snapshot { kernels: None, ..fixture::compiled() });
    let (kind, pattern) = ("kernels".into(), "**".into());
    assert_eq!(screen.press("K").commands(), [Command::Detach { kind, pattern }]);
    screen.press("0").line_with("Waiting for a profiled step.");

    let unavailable = Some("the job runs its own profiler".into());
    let kernels = Some(KernelTable { unavailable, ..KernelTable::default() }.into());
    screen.show(Snapshot { kernels, ..fixture::compiled() }).line_with("No kernels: the job runs");
    screen.show(Snapshot { kernels: None, hooks: Vec::new(), ..fixture::compiled() });
    screen.line_with("K on a module attaches it");
}

#[test]
fn a_kernel_opens_its_module_whose_kernels_add_up() {
    let mut screen = Screen::new(fixture::compiled());
    assert_eq!(screen.press("0jj\r").selected(), "h.0");
    screen.area.height = 60;
    assert!(screen.line_with("sm90").contains("20.0 ms"));
    assert!(screen.press("x").line_with("sm90").contains("8.00 ms"));
    screen.lacks("triton");
}

#[test]
fn equal_lower_bounds_are_not_called_equal() {
    let mut screen = Screen::new(fixture::compiled());
    screen.press("b");
    assert_eq!(screen.line_with("h.0").matches("=?").count(), 2);
    assert!(!screen.line_with("h.3").contains('?'));
}

#[test]
fn ranks_in_no_known_layout_are_not_called_replicas() {
    let mut screen = Screen::new(Snapshot { run: RunInfo::default(), ..fixture::compiled() });
    screen.line_with("2 ranks");
    let cells = screen.press("8").line_with("101");
    assert_eq!(Vec::from_iter(cells.split_whitespace().take(3)), ["1", "–", "–"]);
}
