//! The few statistics that rates, findings and comparisons need.

use super::Mean;

const LONGEST_WARM_UP: u64 = 5;

/// How many of a run's first steps are left out of means, since they compile, tune and allocate.
pub fn warm_up_steps(steps: u64) -> u64 {
    (steps / 4).clamp(1, LONGEST_WARM_UP).min(steps)
}

/// A mean with its standard error.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub mean: f64,
    pub error: f64,
}

impl Estimate {
    /// The sum of the first values over the sum of the second, which are their weights.
    pub fn of_ratio(pairs: impl Iterator<Item = (f64, f64)> + Clone) -> Self {
        let weight: f64 = pairs.clone().map(|pair| pair.1).sum();
        let mean = ratio(pairs.clone().map(|pair| pair.0).sum(), weight).unwrap_or(0.0);
        let squares: f64 = pairs.map(|(value, weight)| (value - mean * weight).powi(2)).sum();
        Self { mean, error: ratio(squares.sqrt(), weight).unwrap_or(0.0) }
    }

    /// Whether the mean is above the limit by more than this many standard errors.
    pub fn exceeds(self, limit: f64, errors: f64) -> bool {
        self.mean - errors * self.error > limit
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some(sorted[last / 2].midpoint(sorted[last.div_ceil(2)]))
}

/// The median, and a standard deviation that outliers do not move: the median absolute deviation,
/// scaled to match on normal data.
pub fn robust(values: &[f64]) -> Option<(f64, f64)> {
    let centre = median(values.iter().copied())?;
    let deviation = median(values.iter().map(|value| (value - centre).abs()))?;
    Some((centre, 1.4826 * deviation))
}

/// Computes in one pass, from distances to the first value, which square without loss.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<Mean> {
    let mut values = values.into_iter();
    let first = values.next()?;
    let (count, sum, squares) = values.fold((1_u32, 0.0, 0.0), |(count, sum, squares), value| {
        (count + 1, sum + (value - first), squares + (value - first).powi(2))
    });
    let shift = sum / f64::from(count);
    let variance = ratio(squares - sum * shift, f64::from(count - 1)).unwrap_or(0.0);
    Some(Mean { mean: (first + shift) as u64, spread: variance.sqrt() as u64, count })
}

/// `None` where the quotient is not a finite number.
pub fn ratio(part: f64, whole: f64) -> Option<f64> {
    Some(part / whole).filter(|ratio| ratio.is_finite())
}

/// The sum of the terms that are known.
pub fn add(sum: Option<u64>, term: Option<u64>) -> Option<u64> {
    term.map(|term| term.saturating_add(sum.unwrap_or(0))).or(sum)
}
