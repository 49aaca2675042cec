//! The moments that charts mark, on the screen and in reports.

use crate::profile::{MilestoneKind, Snapshot};

/// Where two marks meet, the later of these is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Save,
    HookChange,
    Finding,
}

impl Mark {
    pub fn sign(self) -> &'static str {
        ["▾", "◆", "▲"][self as usize]
    }

    pub fn name(self) -> &'static str {
        ["save", "hooks changed", "finding"][self as usize]
    }
}

/// Each mark with its step, in the order in which they are to be drawn.
pub fn marks(snapshot: &Snapshot) -> Vec<(u64, Mark)> {
    let milestones = snapshot.milestones.iter().map(|it| match it.kind {
        MilestoneKind::Save => (it.step, Mark::Save),
        MilestoneKind::HookChange => (it.step, Mark::HookChange),
    });
    // A crash is in a step that never ended, just past the charts' last.
    let findings = snapshot.findings.iter().filter_map(|it| it.step);
    let findings = findings.map(|step| (step.min(snapshot.step), Mark::Finding));
    let mut marks: Vec<_> = milestones.chain(findings).collect();
    marks.sort_by_key(|&(_, mark)| mark);
    marks
}
