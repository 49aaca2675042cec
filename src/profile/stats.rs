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

/// In one pass: distances from the first value are small enough to square without loss.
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
    sum.into_iter().chain(term).reduce(u64::saturating_add)
}
