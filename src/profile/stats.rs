//! The few statistics that rates, findings and comparisons need.

use super::Mean;

/// The value below which this fraction of the values lies, by linear interpolation.
pub fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let place = sorted.len().checked_sub(1)? as f64 * fraction;
    let (low, high) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    Some(low + (high - low) * place.fract())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

/// The median, and a standard deviation that outliers do not move: the median absolute deviation,
/// scaled to match on normal data.
pub fn robust(values: &[f64]) -> Option<(f64, f64)> {
    let centre = median(values.iter().copied())?;
    let deviation = median(values.iter().map(|value| (value - centre).abs()))?;
    Some((centre, 1.4826 * deviation))
}

pub fn mean(values: &[f64]) -> Option<Mean> {
    let count = values.len() as f64;
    let mean = ratio(values.iter().sum(), count)?;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    let spread = ratio(squares, count - 1.0).unwrap_or(0.0).sqrt();
    Some(Mean { mean: mean as u64, spread: spread as u64, count: values.len() as u32 })
}

/// `None` where the quotient is not a finite number.
pub fn ratio(part: f64, whole: f64) -> Option<f64> {
    Some(part / whole).filter(|ratio| ratio.is_finite())
}

/// The sum of the terms that are known.
pub fn add(sum: Option<u64>, term: Option<u64>) -> Option<u64> {
    sum.into_iter().chain(term).reduce(u64::saturating_add)
}
