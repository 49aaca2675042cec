//! Figures as table cells. What was not measured is a dash.

use ratatui::text::Span;

use super::theme::{BAD, dim, plain, strong};
pub use crate::export::grid::{UNKNOWN as DASH, module_name};
use crate::profile::Snapshot;
use crate::protocol::Passes;
pub use crate::text::counted;
use crate::units;
pub use crate::units::real;

/// Picks one figure from those of all passes.
pub type OfPasses = fn(&Passes) -> u64;

/// Zeros are dim, so that the eye goes to the work.
pub fn figure<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> Span<'static> {
    match value.map(show) {
        Some(text) if matches!(text.split([' ', '%']).next(), Some("0")) => dim(text),
        Some(text) if matches!(&text[..], "NaN" | "inf" | "-inf") => strong(text, BAD),
        Some(text) => plain(text),
        None => dim(DASH),
    }
}

/// `61%`, `0.4%`, `<0.1%`.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        0.0..0.05 => "<0.1%".into(),
        value @ -9.95..9.95 => format!("{value:.1}%"),
        value => format!("{value:.0}%"),
    }
}

/// `142`, `12.5K`.
pub fn per_second(value: f64) -> String {
    if value < 999.5 { units::three_digits(value) } else { units::count(value.round() as u64) }
}

pub fn flop_rate(flops_per_s: f64) -> String {
    format!("{}/s", units::flop(flops_per_s))
}

pub fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// A rank's index along an axis of this size. Of several ranks in no known layout, it is unknown.
pub fn coordinate(snapshot: &Snapshot, size: Option<u32>, index: u32) -> Span<'static> {
    let is_known = size.or(snapshot.run.replicas).is_some() || snapshot.ranks.len() == 1;
    if is_known { plain(index.to_string()) } else { dim(DASH) }
}

/// FLOP/s of one rank while it computes.
pub fn achieved(flops: Option<Passes>, time_ns: Option<Passes>) -> Option<f64> {
    Some(ratio(flops?.total(), time_ns?.total())? * 1e9)
}

/// One unit for a whole column, which its title names.
#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    size: f64,
}

impl Unit {
    pub fn of_work(largest: f64) -> Self {
        Self::choose(largest, &["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"])
    }

    /// The unit for times. Milliseconds may take five digits, as seconds would round most to 0.
    pub fn of_time(largest_ns: f64) -> Self {
        let names = ["ns", "µs", "ms", "s"];
        Self::choose(largest_ns, &names[..if largest_ns < 99.9995e9 { 3 } else { 4 }])
    }

    /// The smallest unit in which the largest value takes four digits or fewer.
    fn choose(largest: f64, names: &[&'static str]) -> Self {
        let size = |power: usize| 1e3f64.powi(power as i32);
        let fitting = (0..names.len()).find(|&power| largest < size(power) * 9999.5);
        let power =
            if largest == 0.0 { names.len() / 2 } else { fitting.unwrap_or(names.len() - 1) };
        Self { name: names[power], size: size(power) }
    }

    pub fn number(self, value: f64) -> String {
        match value / self.size {
            small if small > 0.0 && small < 0.005 => "<0.01".into(),
            value => units::three_digits(value),
        }
    }
}
