//! Figures for people: three significant digits and a unit.

/// `81.9M`, `768`.
pub fn count(value: u64) -> String {
    if value < 1000 {
        value.to_string()
    } else {
        scaled(value as f64, 1e3, &["", "K", "M", "B", "T"], "")
    }
}

/// `42.1 GFLOP`.
pub fn flop(value: f64) -> String {
    scaled(value, 1e3, &["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"], " ")
}

/// `1.50 GiB`, `12 B`.
pub fn bytes(value: u64) -> String {
    if value < 1000 {
        return format!("{value} B");
    }
    scaled(value as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"], " ")
}

/// `612 ms`, `14m 05s`.
pub fn duration(nanoseconds: u64) -> String {
    match nanoseconds / 1_000_000_000 {
        0..60 => scaled(nanoseconds as f64, 1e3, &["ns", "µs", "ms", "s"], " "),
        seconds @ 60..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// `42%`.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// `3.214`, `3.00e-4`, `NaN`.
pub fn real(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.01..9.9995 => format!("{value:.3}"),
        9.9995..99.995 => format!("{value:.2}"),
        99.995..99_999.5 => three_digits(value),
        _ => format!("{value:.2e}"),
    }
}

/// `7.09`, `55.1`, `612`, `1190`.
pub fn three_digits(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

fn scaled(mut value: f64, base: f64, units: &[&str], gap: &str) -> String {
    let mut unit = 0;
    while value.abs() >= 999.5 && unit + 1 < units.len() {
        value /= base;
        unit += 1;
    }
    format!("{}{gap}{}", three_digits(value), units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        assert_eq!([count(999), count(999_600), count(81_912_576)], ["999", "1.00M", "81.9M"]);
        assert_eq!([bytes(12), bytes(3 << 29)], ["12 B", "1.50 GiB"]);
        assert_eq!([duration(612_000_000), duration(845_000_000_000)], ["612 ms", "14m 05s"]);
        assert_eq!(flop(42.1e9), "42.1 GFLOP");
    }
}
