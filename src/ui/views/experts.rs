//! How a mixture of experts shares out its tokens.

use crate::ui::figures::{counted, figure, percent, ratio};
use crate::ui::theme::{ACCENT, WARNING, dim, plain, tint};
use crate::ui::widgets::bars::meter;
use crate::ui::widgets::lines::{self, blank, flow, join, labelled, right};
use crate::ui::widgets::{Line, row};
use crate::units;

const BAR_WIDTH: usize = 8;

/// Each expert's share, under a line that says how uneven they are.
pub fn section(tokens: &[u64], width: usize) -> Vec<Line> {
    let Some(&most) = tokens.iter().max() else { return Vec::new() };
    let total = tokens.iter().copied().fold(0, u64::saturating_add);
    let mut facts = vec![
        row![plain(counted(tokens.len(), "expert"))],
        labelled("tokens", plain(units::count(total))),
    ];
    let imbalance = ratio(most, total).map(|share| share * tokens.len() as f64);
    facts.extend(imbalance.map(|it| labelled("busiest", plain(format!("{it:.1}× an even share")))));
    let unused = tokens.iter().filter(|&&count| count == 0).count();
    facts.extend((unused > 0).then(|| row![tint(format!("{unused} got none"), WARNING)]));
    let digits = (tokens.len() - 1).to_string().len();
    let cell = |(expert, &count): (usize, &u64)| {
        let share = right(row![figure(ratio(count, total), percent)], 5);
        let bar = meter(ratio(count, most).unwrap_or_default(), BAR_WIDTH, ACCENT);
        join([row![dim(format!("{expert:digits$}"))], share, bar], blank(1))
    };
    let shares = flow(tokens.iter().enumerate().map(cell), 3, width);
    let note = row![dim("share of the tokens, latest sample")];
    lines::section("Experts", note, width, [flow(facts, 3, width), shares].concat())
}
