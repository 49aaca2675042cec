//! One-line pictures: bars, meters and sparklines.

use ratatui::style::Color;

use super::{Line, Span, row};
use crate::ui::theme::{BAD, RULE, strong, tint};

const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
const LEVELS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

/// A solid bar, exact to an eighth of a cell.
pub fn bar(share: f64, width: usize, colour: Color) -> Span {
    let eighths = cells(share, width * 8);
    tint("█".repeat(eighths / 8) + EIGHTHS[eighths % 8], colour)
}

/// A bar whose first part, `lead` of the same whole, has a colour of its own.
pub fn split_bar(lead: f64, share: f64, width: usize, colours: [Color; 2]) -> Line {
    let whole = cells(share, width * 8) / 8;
    let first = cells(lead, width).min(whole);
    let colour = colours[usize::from(whole > 0 || lead * 2.0 < share)];
    let rest = bar(share.min(1.0) - first as f64 / width.max(1) as f64, width, colour);
    row![tint("█".repeat(first), colours[0]), rest]
}

/// A thin bar on a track, for a part of a known whole.
pub fn meter(share: f64, width: usize, colour: Color) -> Line {
    let filled = cells(share, width);
    row![tint("━".repeat(filled), colour), tint("─".repeat(width - filled), RULE)]
}

/// Shares laid end to end, each with a glyph of its own so that colour is not needed.
pub fn stacked<'a>(parts: impl IntoIterator<Item = (f64, &'a str, Color)>, width: usize) -> Line {
    let (mut line, mut sum, mut drawn) = (Line::default(), 0.0, 0);
    for (share, glyph, colour) in parts {
        sum += share;
        let end = cells(sum, width).max(drawn);
        line.push_span(tint(glyph.repeat(end - drawn), colour));
        drawn = end;
    }
    line
}

/// All the values in at most `width` cells. A cell shows its largest, so that a spike stays.
pub fn sparkline(values: &[f64], floor: Option<f64>, width: usize, colour: Color) -> Line {
    let cells = values.len().min(width);
    let peaks: Vec<_> = (0..cells)
        .map(|cell| {
            let part = &values[cell * values.len() / cells..(cell + 1) * values.len() / cells];
            part.iter()
                .try_fold(f64::MIN, |peak, value| value.is_finite().then(|| peak.max(*value)))
        })
        .collect();
    let finite = || peaks.iter().flatten().copied();
    let low = floor.unwrap_or_else(|| finite().fold(f64::MAX, f64::min));
    let high = finite().fold(f64::MIN, f64::max);
    let level = |peak: f64| LEVELS[self::cells((peak - low) / (high - low), LEVELS.len() - 1)];
    peaks
        .iter()
        .map(|peak| peak.map_or(strong("!", BAD), |peak| tint(level(peak), colour)))
        .collect()
}

/// A histogram with two cells for each bin. Only an empty bin has no bar.
pub fn histogram(counts: &[u64], colour: Color) -> Line {
    let most = counts.iter().copied().max().unwrap_or_default() as f64;
    let bin = |&count: &u64| match count {
        0 => tint("··", RULE),
        _ => tint(LEVELS[cells(count as f64 / most, LEVELS.len() - 1)].repeat(2), colour),
    };
    counts.iter().map(bin).collect()
}

/// The number of cells for a share of the width. NaN gives 0.
fn cells(share: f64, width: usize) -> usize {
    (share.clamp(0.0, 1.0) * width as f64).round() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_a_spike_and_marks_a_nan() {
        let mut values = vec![1.0; 1000];
        values[300] = 9.0;
        values[999] = f64::NAN;
        assert_eq!(sparkline(&values, None, 4, RULE).to_string(), "▁█▁!");
    }
}
