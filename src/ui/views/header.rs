//! The top of the screen: what is training, how it is going, and the views.

use std::collections::BTreeSet;

use super::{findings, host, memory_levels, tabs};
use crate::client::feed::Origin;
use crate::export::marks::Marks;
use crate::export::plain as text;
use crate::profile::Snapshot;
use crate::protocol::{Finding, PeakOrigin, Progress, State};
use crate::ui::figures::{counted, figure, per_second, percent, ratio, real};
use crate::ui::state::{App, View};
use crate::ui::theme::{ACCENT, BAD, GOOD, WARNING, bold, dim, inverse, plain, strong, tint};
use crate::ui::widgets::bars::{meter, sparkline};
use crate::ui::widgets::lines::{blank, clip, ends, fitting, hanging, join, labelled, tail};
use crate::ui::widgets::{Line, row};
use crate::units;

/// From this width on, progress and rates share a line.
const ONE_LINE: usize = 150;
/// From this height on, the header can afford blank lines.
const TALL: usize = 32;
/// The share of the step from which the hooks' cost stands out.
const COSTLY_HOOKS: f64 = 0.1;

/// The header's height, without a failure's message or the worst finding.
pub fn height(width: usize, screen_height: usize) -> usize {
    3 + usize::from(width < ONE_LINE) + 2 * usize::from(screen_height >= TALL)
}

pub fn lines(app: &App, width: usize, screen_height: usize) -> Vec<Line> {
    let snapshot = &*app.snapshot;
    let mut lines = vec![title(app, width)];
    let progress = match &snapshot.progress {
        Some(progress) => loading(progress, width),
        None => steps(snapshot, width),
    };
    let rates = rates(snapshot);
    if width >= ONE_LINE {
        lines.push(fitting([progress, rates].concat(), blank(3), width));
    } else {
        lines.extend([progress, rates].map(|parts| fitting(parts, blank(3), width)));
    }
    let gap = (screen_height >= TALL).then(Line::default);
    lines.extend(gap.clone());
    lines.extend([tabs::line(app, width, lines.len())].into_iter().chain(gap));
    let View { key, name, .. } = findings::VIEW;
    if let Some(failure) =
        findings::failure_text(snapshot).filter(|_| app.detail || app.view.key != key)
    {
        let style = tint("", BAD).style;
        let mut message = hanging(row![strong("✗ ", BAD)], failure, style, width);
        if message.len() > screen_height / 4 {
            message.truncate((screen_height / 4).saturating_sub(1));
            message.push(row![dim(format!("  … the whole message is in {key} {name}"))]);
        }
        lines.extend(message);
    }
    let worst =
        snapshot.findings.first().filter(|it| !it.past && (app.detail || app.view.key != key));
    lines.extend(worst.map(|finding| worst_finding(finding, width)));
    lines
}

/// One line that names the rank, the module and the line, and then as much of the rest as fits.
fn worst_finding(finding: &Finding, width: usize) -> Line {
    let (name, colour) = findings::badge(finding);
    let more = row![dim("press "), strong(findings::VIEW.key.to_string(), ACCENT)];
    let room = width.saturating_sub(more.width() + 2);
    let module = finding.module.as_ref().filter(|path| !path.is_empty());
    let parts = [
        (9, Some(strong(name, colour))),
        (6, finding.culprit().map(plain)),
        (7, module.map(|path| bold(tail(path, room / 3)))),
        (8, finding.short_source().map(|source| tint(source, ACCENT))),
    ];
    let parts = parts.into_iter().filter_map(|(priority, part)| Some((priority, row![part?])));
    let subject = fitting(parts.collect(), dim(" · "), room);
    let message = (subject.width() + 16 < room).then(|| row![dim(&finding.message)]);
    ends(clip(join([subject].into_iter().chain(message), blank(2)), room), more, width)
}

fn title(app: &App, width: usize) -> Line {
    let Snapshot { run, modules, ranks, .. } = &*app.snapshot;
    let root = modules.first().map(|root| &root.info);
    let model = run.model.as_ref().or(root.map(|root| &root.type_name));
    let device = ranks.iter().filter_map(|rank| rank.device.as_ref()?.id.split(':').next()).next();
    let device: Vec<_> = device.into_iter().chain(run.precision.as_deref()).collect();
    let layout = match text::layout(run).join(" × ") {
        layout if layout.is_empty() && ranks.len() > 1 => counted(ranks.len(), "rank"),
        layout => layout,
    };
    let sharding = run.sharding.as_ref().map(|sharding| match app.snapshot.unsharded {
        true => (8, Some(tint(format!("{sharding} unsharded"), WARNING))),
        false => (5, Some(plain(sharding))),
    });
    let parts = [
        (9, model.map(|model| bold(model.trim_end_matches('/').rsplit('/').next().unwrap_or("")))),
        (3, root.map(|root| plain(units::count(root.params)))),
        (4, Some(plain(device.join(" ")))),
        (6, Some(plain(layout))),
        sharding.unwrap_or_default(),
        (1, run.name.as_ref().map(|name| dim(format!("run {name}")))),
    ];
    let parts = parts.into_iter().filter_map(|(priority, span)| {
        Some((priority, row![span.filter(|span| span.width() > 0)?]))
    });
    let (logo, state) = (row![strong("dstop", ACCENT)], state(app));
    let room = width.saturating_sub(logo.width() + state.width() + 4);
    ends(join([logo, fitting(parts.collect(), dim(" · "), room)], blank(2)), state, width)
}

fn state(app: &App) -> Line {
    let early = app.latest.run.total_steps.is_some_and(|total| app.latest.step < total);
    let stalled = app.latest.findings.iter().any(|finding| finding.is_standstill());
    let (word, colour) = match app.latest.state {
        State::Finished if app.latest.stopped && app.latest.run.joined == Some(true) => {
            ("■ left", GOOD)
        }
        State::Finished if early || app.latest.stopped => ("■ stopped", GOOD),
        State::Finished => ("✓ finished", GOOD),
        State::Failed => ("✗ failed", BAD),
        _ if app.origin == Origin::Live && app.closed => ("✗ disconnected", BAD),
        _ if app.stopping.is_some() => ("■ stopping", WARNING),
        State::Training | State::Loading if stalled => ("! stalled", BAD),
        State::Loading => ("○ loading", ACCENT),
        State::Training => ("● training", GOOD),
        State::Paused => ("‖ paused", WARNING),
        State::Generating => ("● generating", ACCENT),
        State::Validating => ("● validating", ACCENT),
        State::Saving => ("● saving", ACCENT),
    };
    let replay = &app.replay;
    let badge = match app.origin {
        Origin::Live if app.frozen => " view frozen ".into(),
        Origin::Live => return row![strong(word, colour)],
        Origin::Snapshot => " snapshot ".into(),
        Origin::Recording => {
            let word = if replay.playing { "playing" } else { "replay" };
            format!(" {word} {}/{} ", (replay.frame + 1).min(replay.frames), replay.frames)
        }
    };
    // A file tells how the run ended, but must not look as if it were going on.
    match app.origin == Origin::Live || matches!(app.latest.state, State::Finished | State::Failed)
    {
        true => row![inverse(badge, WARNING), blank(1), strong(word, colour)],
        false => row![inverse(badge, WARNING)],
    }
}

fn loading(progress: &Progress, width: usize) -> Vec<(u8, Line)> {
    let mut parts = vec![(9, row![plain(&progress.label)])];
    let mut amount = units::bytes(progress.done);
    if let Some((total, share)) = progress.total.and_then(|t| Some((t, ratio(progress.done, t)?))) {
        parts.push((7, meter(share, (width / 5).min(24), ACCENT)));
        amount = format!("{amount} of {}", units::bytes(total));
    }
    parts.push((8, row![plain(amount)]));
    parts
}

fn steps(snapshot: &Snapshot, width: usize) -> Vec<(u8, Line)> {
    let [gpu, host] = memory_levels::figures(snapshot);
    // On a narrow screen the bar and the trend make room for the memory.
    let room = if host.is_some() && width < 100 { width / 2 } else { width };
    let mut step = labelled("step", bold(snapshot.step.to_string()));
    let mut eta = None;
    if let Some(total) = snapshot.run.total_steps {
        step.spans.extend([dim(format!("/{total}")), blank(1)]);
        let share = ratio(snapshot.step, total).unwrap_or_default();
        step.spans.extend(meter(share, (room / 6).min(14), GOOD).spans);
        let left = total.saturating_sub(snapshot.step);
        let going = left > 0 && !matches!(snapshot.state, State::Finished | State::Failed);
        eta = snapshot.rates.step_ns.filter(|_| going).map(|step| step.mean.saturating_mul(left));
    }
    let mut parts = vec![(9, step)];
    let epoch = snapshot.steps.last().and_then(|step| step.epoch);
    parts.extend(epoch.map(|epoch| (7, labelled("epoch", plain(format!("{:.2}", epoch.0))))));
    let elapsed = snapshot.time_spent.as_ref().map(|spent| roughly(spent.total_ns));
    parts.extend(elapsed.map(|time| (5, labelled("elapsed", plain(time)))));
    parts.extend(eta.map(|eta| (7, labelled("eta", plain(roughly(eta))))));
    let losses: Vec<_> = snapshot.steps.iter().filter_map(|step| Some(step.loss?.0)).collect();
    if let Some(&loss) = losses.last() {
        let value = if loss.is_finite() { bold(real(loss)) } else { strong(real(loss), BAD) };
        let trend = sparkline(&losses, None, (room / 5).min(16), ACCENT);
        parts.push((8, join([labelled("loss", value), trend], blank(1))));
    }
    let host = host.map(|line| (if gpu.is_some() { 1 } else { 6 }, line));
    parts.extend(gpu.map(|line| (6, line)).into_iter().chain(host));
    parts
}

/// Formats an estimate in whole seconds, or in days and hours from two days on.
fn roughly(nanoseconds: u64) -> String {
    match nanoseconds.div_ceil(1_000_000_000) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ 172_800.. => format!("{}d {:02}h", seconds / 86_400, seconds / 3600 % 24),
        seconds => units::duration(seconds * 1_000_000_000),
    }
}

fn rates(snapshot: &Snapshot) -> Vec<(u8, Line)> {
    let rates = &snapshot.rates;
    let with_unit = |text: String| {
        let (number, unit) = text.split_once(' ').unwrap_or((&text, ""));
        row![bold(number), dim(format!(" {unit}"))]
    };
    let throughput = match rates.tokens_per_s {
        Some(tokens) => Some(format!("{} tok/s", per_second(tokens))),
        None => rates.samples_per_s.map(|samples| format!("{} samples/s", per_second(samples))),
    };
    let utilisation = rates.utilisation.map(|share| {
        let share = Marks::of_rates(rates).work(percent(share));
        with_unit(format!("{share} of {}peak", peak_origin(snapshot)))
    });
    let hooks = match rates.hook_share {
        Some(share @ COSTLY_HOOKS..) => strong(percent(share), WARNING),
        share => figure(share, percent),
    };
    let hooks = (snapshot.step > 0).then(|| labelled("hooks", hooks));
    let dropped = format!("{} dropped", counted(snapshot.dropped as usize, "sample"));
    let parts = [
        (2, rates.step_ns.map(|step| with_unit(format!("{}/step", units::duration(step.mean))))),
        (5, throughput.map(with_unit)),
        (1, text::padding(rates).map(with_unit)),
        (6, text::flop_rate(rates).map(with_unit)),
        (4, utilisation),
        (3, hooks),
        (7, (snapshot.dropped > 0).then(|| row![tint(dropped, WARNING)])),
    ];
    let of_host = snapshot.hardware.host.last().into_iter().flat_map(host::figures).flatten();
    let of_host = of_host.map(|(is_low, line)| (if is_low { 7 } else { 0 }, line));
    parts
        .into_iter()
        .filter_map(|(priority, part)| Some((priority, part?)))
        .chain(of_host)
        .collect()
}

/// `measured ` or `datasheet `, to stand before "peak".
pub fn peak_origin(snapshot: &Snapshot) -> &'static str {
    let origins = snapshot.ranks.iter().filter_map(|rank| rank.device.as_ref()?.peak_origin);
    let measured: BTreeSet<_> = origins.map(|origin| origin == PeakOrigin::Measured).collect();
    match (measured.contains(&true), measured.contains(&false)) {
        (true, false) => "measured ",
        (false, true) => "datasheet ",
        _ => "",
    }
}
