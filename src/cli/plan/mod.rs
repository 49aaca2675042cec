//! `dstop plan`.

#[cfg(feature = "engine")]
mod report;

use std::path::PathBuf;

use clap::ValueHint;

use crate::error::Failure;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "TRAIN.TOML", value_hint = ValueHint::FilePath, default_value = "train.toml")]
    config: PathBuf,
    /// Override one setting; may be repeated
    #[arg(long, value_name = "TABLE.KEY=VALUE")]
    set: Vec<String>,
    /// The memory of one rank, such as 80GiB; by default, what this machine has
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[cfg(not(feature = "engine"))]
pub fn run(_args: Args) -> Result<(), Failure> {
    Err(super::no_engine())
}

#[cfg(feature = "engine")]
pub fn run(args: Args) -> Result<(), Failure> {
    use crate::config::{self, Workload};

    let config = config::load(Some(&args.config), &args.set, Workload::Configured)?;
    let report = report::Report::new(&config, args.memory)?;
    super::print(&if args.json { report.json()? } else { report.text() })
}

/// `GB` is decimal; `GiB` and a bare `G` are binary.
fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix));
    let scale = match power.map(|power| (power as i32 + 1, &unit[1..])) {
        Some((power, "b")) => Some(1000f64.powi(power)),
        Some((power, "" | "i" | "ib")) => Some(1024f64.powi(power)),
        _ => (unit == "b").then_some(1.0),
    };
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    let bytes = bytes.filter(|bytes| *bytes >= 1.0).map(|bytes| bytes as u64);
    bytes.ok_or_else(|| "write a size with its unit, such as 80GiB or 512MB".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_size_needs_its_unit() {
        let sizes = ["80GiB", "80 G", "1.5kb", "7B", "80", "-1G", "GB", "1é"];
        let expected =
            [Some(80 << 30), Some(80 << 30), Some(1500), Some(7), None, None, None, None];
        assert_eq!(sizes.map(|size| super::parse_size(size).ok()), expected);
    }
}
