//! The mouse, the job's own scalars, and the marks on charts.

use super::Screen;
use crate::client::feed::Origin;
use crate::profile::synthetic::Job;
use crate::profile::{MetricPoint, Milestone, MilestoneKind};
use crate::protocol::{HostReading, Real};

impl Screen {
    fn click_on(&mut self, wanted: &str) -> &mut Self {
        let (text, line) = (self.text(), self.line_with(wanted));
        let row = text.lines().position(|it| it == line).unwrap();
        let column = line[..line.find(wanted).unwrap()].chars().count();
        self.press(&format!("\x1b[<0;{};{}M", column + 1, row + 1))
    }
}

#[test]
fn a_click_selects_a_row_or_a_tab_and_a_second_opens_the_row() {
    let mut screen = Screen::new(Job::new(2, 2).trained(12).snapshot());
    screen.press("\x1b[<65;9;9M");
    assert_eq!(screen.app.outline.cursor.at(), 3);
    let name = screen.selected().rsplit('.').next().unwrap().to_owned();
    let path = screen.selected().to_owned();
    screen.press("g").click_on(&format!(" {name} "));
    assert!(screen.selected() == path && !screen.app.detail);
    assert!(screen.click_on(&format!(" {name} ")).app.detail);
    assert_eq!(screen.click_on("Metrics").app.view.name, "Metrics");
}

#[test]
fn metrics_show_marks_the_host_and_what_the_job_logs() {
    let mut snapshot = Job::new(1, 1).trained(40).snapshot();
    let point = |step| MetricPoint { step, value: Real((step as f64).sqrt()) };
    snapshot.metrics.insert("eval/reward".into(), (1..=40).map(point).collect());
    let kinds = [(10, MilestoneKind::Save), (30, MilestoneKind::HookChange)];
    snapshot.milestones = kinds.map(|(step, kind)| Milestone { step, kind }).into();
    let (disk_free, disk_total) = (Some(1 << 30), Some(1 << 40));
    snapshot.hardware.host = vec![HostReading {
        cpu_percent: Some(40),
        disk_free,
        disk_total,
        ..HostReading::default()
    }];
    let mut screen = Screen::of(Origin::Live, snapshot, 80, 30);
    screen.line_with("disk 1.00 GiB free");
    insta::assert_snapshot!(screen.press("5G").text());
    screen.press("g").line_with("▾ save  ◆ hooks changed");
}
