//! The resolved config with the origin of each value, and details of the run and its ranks.

use ratatui::buffer::Buffer;

use super::header::peak_origin;
use crate::export::diff::flatten;
use crate::profile::Snapshot;
use crate::protocol::RankCoords;
use crate::ui::figures::{coordinate, figure, flop_rate};
use crate::ui::state::{App, View};
use crate::ui::theme::{ACCENT, bold, dim, plain, tint};
use crate::ui::widgets::lines::{beside, blank, hanging, heading, join, left, spaced};
use crate::ui::widgets::paint::Area;
use crate::ui::widgets::table::{Column, Table};
use crate::ui::widgets::{GUTTER, Line, WIDE, row};

const RANKS_LISTED: usize = 64;

pub const VIEW: View = View::new("Config", '8', draw);

fn draw(app: &App, screen: &mut Buffer, area: Area) {
    let (snapshot, width) = (&*app.snapshot, area.width());
    let lines = if width >= WIDE && snapshot.config.is_some() {
        let (first, rest) = (width * 3 / 5, width - width * 3 / 5 - GUTTER);
        let second = spaced([run(snapshot, rest), ranks(snapshot, rest)]);
        beside(settings(snapshot, first), second, first, GUTTER)
    } else if snapshot.run.command.is_some() {
        spaced([run(snapshot, width), ranks(snapshot, width), settings(snapshot, width)])
    } else {
        spaced([settings(snapshot, width), run(snapshot, width), ranks(snapshot, width)])
    };
    area.page(screen, lines, &app.scroll);
}

fn settings(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let Some(config) = &snapshot.config else { return Vec::new() };
    let entries = flatten("", config);
    let key_width = entries.iter().map(|(key, _)| key.len() + 2).max().unwrap_or(0).min(width / 2);
    let value_width = (width - key_width) * if snapshot.origins.is_empty() { 5 } else { 3 } / 5;
    let note =
        if snapshot.origins.is_empty() { row![] } else { row![dim("and where each came from")] };
    let mut lines = vec![heading("Settings", note, width)];
    for (key, value) in entries {
        let mut keys = std::iter::successors(Some(&key[..]), |key| Some(key.rsplit_once('.')?.0));
        let origin = keys.find_map(|key| snapshot.origins.get(key)).map_or("", String::as_str);
        let usual = origin.starts_with("default");
        let (table, name) = key.split_at(key.rfind('.').map_or(0, |dot| dot + 1));
        let lead = left(row![dim(table), plain(name)], key_width);
        let style = if usual { plain("") } else { bold("") }.style;
        let value = hanging(lead, &value.to_string(), style, key_width + value_width);
        let style = if usual { dim("") } else { tint("", ACCENT) }.style;
        let room = (width - key_width - value_width).saturating_sub(2);
        let origin = hanging(Line::default(), origin, style, room);
        lines.extend(beside(value, origin, key_width + value_width, 2));
    }
    lines
}

fn run(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let Snapshot { run, hardware, .. } = snapshot;
    let peak = |peak| format!("{} {}", flop_rate(peak as f64), peak_origin(snapshot));
    let facts = [
        ("name", run.name.clone()),
        ("model", run.model.clone()),
        ("command", run.command.clone()),
        ("commit", run.commit.clone()),
        ("folder", run.dir.clone()),
        (
            if run.joined == Some(true) { "joined after" } else { "resumed from" },
            snapshot.resumed_from.map(|step| format!("step {step}")),
        ),
        ("hardware", (!hardware.devices.is_empty()).then(|| hardware.devices.join(", "))),
        ("peak", hardware.peak_flops.map(peak)),
    ];
    let versions =
        snapshot.versions.iter().map(|(name, version)| (&name[..], Some(version.clone())));
    let mut lines = vec![heading("Run", Line::default(), width)];
    for (label, text) in facts.into_iter().chain(versions) {
        let lead = join([left(row![dim(label)], 12), Line::default()], blank(2));
        lines.extend(
            text.iter().flat_map(|text| hanging(lead.clone(), text, plain("").style, width)),
        );
    }
    lines
}

fn ranks(snapshot: &Snapshot, width: usize) -> Vec<Line> {
    let ranks = &snapshot.ranks[..snapshot.ranks.len().min(RANKS_LISTED)];
    if ranks.is_empty() {
        return Vec::new();
    }
    let device = |row: usize| ranks[row].device.as_ref();
    let run = &snapshot.run;
    let axis = |title: &str, size, index: fn(RankCoords) -> u32| {
        Column::number(title, 2, move |row| coordinate(snapshot, size, index(ranks[row].coords)))
            .priority(3)
    };
    let mut columns = vec![
        Column::number("RANK", 4, |row| plain(ranks[row].rank.to_string())),
        axis("STAGE", run.stages, |it| it.pipeline),
        axis("REPLICA", run.replicas, |it| it.data),
    ];
    columns.extend((run.tensor > Some(1)).then(|| axis("TP", run.tensor, |it| it.tensor)));
    columns.extend((run.context > Some(1)).then(|| axis("CP", run.context, |it| it.context)));
    columns.extend((run.expert > Some(1)).then(|| axis("EP", run.expert, |it| it.expert)));
    columns.extend([
        Column::number("PID", 7, |row| plain(ranks[row].pid.to_string())),
        Column::number("DEVICE", 7, |row| figure(device(row), |device| device.id.clone()))
            .priority(2),
        Column::number("THREADS", 7, |row| {
            figure(device(row).and_then(|d| d.threads), |n| n.to_string())
        })
        .priority(1),
        Column::text("HOST", 8..32, |row, _| row![plain(&ranks[row].host)]).priority(4),
    ]);
    let cut = format!("first {} of {}", ranks.len(), snapshot.ranks.len());
    let note = if ranks.len() < snapshot.ranks.len() { row![dim(cut)] } else { Line::default() };
    [vec![heading("Ranks", note, width)], Table::new(columns, width).lines(0..ranks.len())].concat()
}
