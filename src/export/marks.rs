//! The signs on figures that are not exact: `≥` on a lower bound, and `~` on an estimate.

use crate::profile::{ModuleRow, Rates};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub lower_bound: bool,
    pub estimated: bool,
}

impl Marks {
    pub fn of(module: &ModuleRow) -> Self {
        Self { lower_bound: module.lower_bound, estimated: module.estimated }
    }

    pub fn of_rates(rates: &Rates) -> Self {
        Self { lower_bound: rates.lower_bound, estimated: false }
    }

    pub fn or(self, other: Self) -> Self {
        let lower_bound = self.lower_bound || other.lower_bound;
        Self { lower_bound, estimated: self.estimated || other.estimated }
    }

    pub fn work(self, figure: String) -> String {
        Self { estimated: false, ..self }.rate(figure)
    }

    pub fn time(self, figure: String) -> String {
        Self { lower_bound: false, ..self }.rate(figure)
    }

    /// Work over time has the marks of both.
    pub fn rate(self, figure: String) -> String {
        let sign = match (self.lower_bound, self.estimated) {
            (false, false) => return figure,
            (true, false) => "≥",
            (false, true) => "~",
            (true, true) => "≥~",
        };
        // `≥<0.1%` would say nothing.
        match figure.strip_prefix('<') {
            Some(small) => format!("{sign}0{}", small.trim_start_matches(['0', '1', '.'])),
            None => format!("{sign}{figure}"),
        }
    }

    /// What the signs mean, for text that has no help screen.
    pub fn legend(self) -> String {
        let lines = [
            (self.lower_bound, "≥ marks a lower bound: some operations have no FLOP formula.\n"),
            (self.estimated, "~ marks an estimate: the time includes a share of a fused kernel.\n"),
        ];
        lines.into_iter().filter_map(|(is_used, line)| is_used.then_some(line)).collect()
    }
}
