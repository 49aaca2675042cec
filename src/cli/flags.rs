//! The flags of the commands that start or plan a run. They parse in a build with no engine too.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::ValueHint;
use clap::builder::PossibleValuesParser;

use crate::diagnose::KINDS;
use crate::error::Failure;
use crate::transport::registry;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
pub struct RunFlags {
    /// Print plain progress lines and stay in the foreground (implied when output is no terminal)
    #[arg(long)]
    pub headless: bool,
    /// The run's name, for `ctl`, `attach` and its folder in dstop-runs
    #[arg(long, value_parser = registry::parse_name)]
    pub name: Option<String>,
    /// Write a snapshot to this file at the end
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub snapshot: Option<PathBuf>,
    /// On such a finding: print it, save the snapshot, end the job and exit with 1
    #[arg(long, value_name = "KIND[,KIND]", value_delimiter = ',', hide_possible_values = true, value_parser = PossibleValuesParser::new(KINDS))]
    pub fail_on: Vec<String>,
    /// Run this, without a shell, for each new finding, which is its input as JSON
    #[arg(long, value_name = "PROGRAM", value_hint = ValueHint::ExecutablePath, value_parser = parse_program)]
    pub on_finding: Option<PathBuf>,
    /// Serve the header's figures and the findings to Prometheus, on loopback unless told otherwise
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_endpoint)]
    pub prometheus: Option<SocketAddr>,
}

/// Looks the program up now, since it may first be needed when nobody is there to see it fail.
fn parse_program(name: &str) -> Result<PathBuf, String> {
    which::which(name).map_err(|_| {
        "there is no such executable; give its path (as in ./notify.sh), with no arguments".into()
    })
}

fn parse_endpoint(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = text.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or(text.parse())
        .map_err(|_| "write a port, or an address with its port, such as 0.0.0.0:9464".into())
}

/// The absolute path of a file to be written later. Fails now if the write is bound to fail.
pub fn output_file(file: &Path) -> Result<PathBuf, Failure> {
    let refuse = |why: String| Failure::usage(format!("cannot write {}: {why}", file.display()));
    let path = std::path::absolute(file).map_err(|error| refuse(error.to_string()))?;
    if path.is_dir() || file.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(refuse("it is a folder; name a file in it".into()));
    }
    // Only root may write in /dev, but anybody may write to /dev/stdout.
    if crate::fs::is_stream(&path) {
        let open = path.exists();
        return open.then_some(path).ok_or_else(|| refuse("that descriptor is not open".into()));
    }
    let folder = path.parent().unwrap_or(&path);
    if !folder.is_dir() {
        return Err(refuse(format!("there is no folder {}; make it first", folder.display())));
    }
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)
        .map_err(|error| refuse(format!("{error}; choose another folder")))?;
    Ok(path)
}

#[derive(clap::Args, Debug, Default, PartialEq)]
pub struct TrainFlags {
    #[command(flatten)]
    pub run: RunFlags,
    /// Train until this step, whatever the config says
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Override one setting; may be repeated
    #[arg(long, value_name = "TABLE.KEY=VALUE")]
    pub set: Vec<String>,
    /// Write the final weights as a folder that `transformers` loads
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub export: Option<PathBuf>,
    /// Let --export replace a model that is in its folder
    #[arg(long, requires = "export")]
    pub overwrite: bool,
    /// Continue from the latest checkpoint of this config
    #[arg(long)]
    pub resume: bool,
}

#[derive(clap::Args)]
pub struct RankArgs {
    /// The config, with the same settings on every host
    #[arg(value_name = "TRAIN.TOML", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub flags: TrainFlags,
}

#[derive(clap::Args)]
pub struct PlanArgs {
    #[arg(value_name = "TRAIN.TOML", value_hint = ValueHint::FilePath, default_value = "train.toml")]
    pub config: PathBuf,
    /// Override one setting; may be repeated
    #[arg(long, value_name = "TABLE.KEY=VALUE")]
    pub set: Vec<String>,
    /// The memory of one rank, such as 80GiB; by default, what this machine has
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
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
