//! What a report says, apart from its format. All of it is plain text.

use super::chart::{self, Chart};
use crate::export::diff::flatten;
use crate::export::grid::cells;
use crate::export::{plain, stacks, table, verdict};
use crate::profile::Snapshot;
use crate::protocol::{Finding, Severity, State};
use crate::units;

const MOST_MODULES: usize = 2000;
const MOST_STACK_LINES: usize = 400;
const HOT_LINES: usize = 8;
const LOG_LINES: usize = 30;

pub struct Report {
    pub title: String,
    pub facts: Vec<String>,
    /// How the run stands, in a sentence, and the worst severity behind that.
    pub outcome: (String, Option<Severity>),
    pub sections: Vec<(&'static str, Vec<Block>)>,
}

pub enum Block {
    Text(String),
    Code(Vec<String>),
    /// A finding: its heading, its severity unless it is past, and the rest.
    Finding(String, Option<Severity>, Vec<Block>),
    /// Parts of a whole: the name, the share and the amount of each.
    Shares(Vec<(String, f64, String)>),
    Charts(Vec<Chart>),
    /// How many columns hold text and not figures, and the rows, of which the first has the titles.
    Table(usize, Vec<Vec<String>>),
    /// Like a table, with each row's depth in a tree.
    Tree(Vec<usize>, Vec<Vec<String>>),
}

impl Report {
    pub fn new(snapshot: &Snapshot) -> Self {
        let stacks =
            Vec::from_iter(stacks::lines(&snapshot.stacks).into_iter().take(MOST_STACK_LINES));
        let log = &snapshot.log[snapshot.log.len().saturating_sub(LOG_LINES)..];
        let sections = [
            ("Verdict", verdict_of(snapshot)),
            ("Findings", snapshot.findings.iter().map(finding).collect()),
            ("Stacks", code(stacks)),
            ("Where the time went", time(snapshot)),
            (
                "Charts",
                Vec::from_iter(
                    Some(chart::all(snapshot)).filter(|it| !it.is_empty()).map(Block::Charts),
                ),
            ),
            ("Modules", modules(snapshot)),
            ("Settings", settings(snapshot)),
            ("Last output", code(log.iter().map(|line| line.text.clone()).collect())),
        ];
        Self {
            title: snapshot.run.name.clone().unwrap_or("run".into()),
            facts: table::run(snapshot)
                .into_iter()
                .skip(snapshot.run.name.iter().count())
                .collect(),
            outcome: outcome(snapshot),
            sections: sections.into_iter().filter(|(_, blocks)| !blocks.is_empty()).collect(),
        }
    }
}

fn code(lines: Vec<String>) -> Vec<Block> {
    Vec::from_iter((!lines.is_empty()).then_some(Block::Code(lines)))
}

fn outcome(snapshot: &Snapshot) -> (String, Option<Severity>) {
    let worst = snapshot.findings.first().filter(|finding| !finding.past);
    let is_early = snapshot.run.total_steps.is_some_and(|total| snapshot.step < total);
    let how = match snapshot.state {
        State::Failed => "Failed after",
        State::Finished if snapshot.stopped && snapshot.run.joined == Some(true) => "Watched until",
        State::Finished if snapshot.stopped || is_early => "Stopped at",
        State::Finished => "Finished at",
        _ => "Still running at",
    };
    let step = plain::step_of(snapshot.step, snapshot.run.total_steps);
    let cause = worst.map_or(String::new(), |it| format!(": {}", verdict::label(it)));
    let severity =
        snapshot.failure.as_ref().map(|_| Severity::Error).or(worst.map(|it| it.severity));
    (format!("{how} step {step}{cause}"), severity)
}

fn verdict_of(snapshot: &Snapshot) -> Vec<Block> {
    let failure =
        snapshot.failure.iter().filter_map(|it| it.message.lines().next().map(String::from));
    let figures = match snapshot.steps.is_empty() {
        true => "No step was seen.".into(),
        false => table::rates(snapshot).join(" · "),
    };
    failure.chain([figures]).chain(verdict::lines(snapshot)).map(Block::Text).collect()
}

fn finding(finding: &Finding) -> Block {
    let mut blocks = vec![Block::Text(finding.message.clone())];
    if let Some(source) = &finding.source {
        let numbered = finding.excerpt.iter().flat_map(|excerpt| {
            excerpt.lines.iter().zip(u64::from(excerpt.first_line)..).map(|(text, number)| {
                let mark = if number == u64::from(excerpt.line) { '>' } else { ' ' };
                format!("{mark} {number:>4}  {text}")
            })
        });
        blocks.push(Block::Code([source.clone()].into_iter().chain(numbered).collect()));
    }
    blocks.extend(finding.remedy.iter().map(|remedy| Block::Text(format!("→ {remedy}"))));
    let frames = stacks::shown(&finding.stack)
        .map(|it| format!("{} in {}", stacks::location(it), it.function));
    blocks.extend(code(frames.collect()));
    Block::Finding(
        verdict::label(finding),
        Some(finding.severity).filter(|_| !finding.past),
        blocks,
    )
}

fn time(snapshot: &Snapshot) -> Vec<Block> {
    let Some(spent) = &snapshot.time_spent else { return Vec::new() };
    let parts = verdict::parts_of_time(spent).into_iter();
    let mut blocks = vec![Block::Shares(
        parts.map(|(name, ns, share)| (name.into(), share, units::duration(ns))).collect(),
    )];
    let mut lines: Vec<_> = snapshot.hot_lines.iter().collect();
    lines.sort_by_key(|line| std::cmp::Reverse(line.time_ns));
    let rows = lines.iter().take(HOT_LINES).map(|line| {
        let time = format!("~{}", units::duration(line.time_ns));
        cells([&line.source.short(), &line.source.function, line.phase.name(), &time])
    });
    let titles = cells(["LINE", "FUNCTION", "PHASE", "A STEP (SAMPLED)"]);
    blocks.extend(
        (!lines.is_empty()).then(|| Block::Table(3, [titles].into_iter().chain(rows).collect())),
    );
    blocks
}

/// A large model loses its deepest levels, so that the page still opens at once.
fn modules(snapshot: &Snapshot) -> Vec<Block> {
    let depth = |path: &str| path.split_terminator('.').count();
    let mut depths: Vec<_> = snapshot.modules.iter().map(|row| depth(&row.info.path)).collect();
    depths.sort_unstable();
    let too_deep = depths.get(MOST_MODULES).map_or(usize::MAX, |&depth| depth.max(2));
    let shown = snapshot.modules.iter().filter(|row| depth(&row.info.path) < too_deep);
    let shown: Vec<_> = shown.take(MOST_MODULES).collect();
    if shown.is_empty() {
        return Vec::new();
    }
    let mut blocks = vec![Block::Tree(
        shown.iter().map(|row| depth(&row.info.path)).collect(),
        table::module_rows(&shown),
    )];
    blocks.extend(table::legend(snapshot, &shown).lines().map(|line| Block::Text(line.into())));
    let left_out = snapshot.modules.len() - shown.len();
    blocks.extend(
        (left_out > 0).then(|| Block::Text(format!("{left_out} more modules are left out."))),
    );
    blocks
}

fn settings(snapshot: &Snapshot) -> Vec<Block> {
    let run = [("command", &snapshot.run.command), ("commit", &snapshot.run.commit)];
    let run = run.into_iter().filter_map(|(name, text)| Some(cells([name, text.as_ref()?])));
    let versions = snapshot.versions.iter().map(|(name, version)| cells([name, version]));
    let config = snapshot.config.iter().flat_map(|config| flatten("", config));
    let config = config.map(|(key, value)| vec![key, value.to_string()]);
    let rows: Vec<_> = [cells(["SETTING", "VALUE"])]
        .into_iter()
        .chain(run)
        .chain(versions)
        .chain(config)
        .collect();
    Vec::from_iter((rows.len() > 1).then_some(Block::Table(2, rows)))
}
