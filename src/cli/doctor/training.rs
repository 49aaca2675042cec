//! Trains the demo on each device and layout, and compares the results with one CPU rank's.

use std::process::{Command, Stdio};

use crate::cli::output::{print_check, print_check_line};
use crate::error::Failure;
use crate::profile::Snapshot;
use crate::protocol::Step;
use crate::store::Stored;
use crate::units;

const ONE_RANK: &str = "parallel.data=1 parallel.pipeline=1";
const ALL_HOOKS: &str = r#"profile.hooks=["flops:**","time:**","memory:**","numerics:**"]"#;
/// Each trial's name, its settings, and how far its losses may be from those of one CPU rank.
const TRIALS: [(&str, &[&str], f64); 3] = [
    ("one rank, all hooks", &[ONE_RANK, ALL_HOOKS], 1e-4),
    ("2 stages × 2 replicas, ZeRO-3", &[], 1e-4),
    ("bf16", &[ONE_RANK, "train.precision=bf16"], 2e-2),
];

/// Returns the number of checks that failed.
pub fn check_training() -> Result<usize, Failure> {
    let reference = train("cpu", &[ONE_RANK]);
    let mut failures =
        print_check("cpu", reference.as_ref().map(describe).map_err(Failure::clone))?;
    let Ok(reference) = reference else { return Ok(failures) };
    let gpus = crate::engine::parallel::device::usable_gpus(4).map(|gpus| gpus.len());
    for device in ["cpu", "cuda"].into_iter().take(1 + usize::from(matches!(gpus, Ok(1..)))) {
        for (name, settings, tolerance) in TRIALS {
            let outcome =
                train(device, settings).and_then(|run| compare(&run, &reference, tolerance));
            failures += print_check(&format!("{device}: {name}"), outcome)?;
        }
    }
    match gpus {
        Ok(0) => print_check_line("–", "cuda", "not tried: there is no GPU to see")?,
        Ok(count) => {
            print_check_line("–", "cuda", &format!("GPUs: {count}; NCCL is tried from 4"))?
        }
        Err(error) => failures += print_check("cuda", Err(error.into()))?,
    }
    Ok(failures)
}

fn train(device: &str, settings: &[&str]) -> Result<Snapshot, Failure> {
    let failed = |error: std::io::Error| Failure::run(format!("cannot start a trial: {error}"));
    let folder = tempfile::tempdir().map_err(failed)?;
    let common = format!(
        "train.device={device} train.micro_batch=2 optimizer.warmup_steps=0 optimizer.lr=3e-4"
    );
    let settings =
        settings.iter().copied().chain([common.as_str()]).flat_map(str::split_whitespace);
    let output = Command::new(std::env::current_exe().map_err(failed)?)
        .args(["demo", "--headless", "--steps=3", "--name=doctor", "--snapshot=end.json"])
        .args(settings.map(|setting| format!("--set={setting}")))
        .current_dir(&folder)
        .env("DSTOP_RUNTIME_DIR", folder.path().join("r"))
        .stdin(Stdio::null())
        .output()
        .map_err(failed)?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Failure::run(said.rsplit("error: ").next().unwrap_or_default().trim()));
    }
    Ok(Stored::open(&folder.path().join("end.json"))?.last_snapshot())
}

fn describe(run: &Snapshot) -> String {
    let peak = run.hardware.peak_flops.map(|peak| format!(", peak {}/s", units::flop(peak as f64)));
    let libtorch = run.versions.get("libtorch").map(|version| format!(", libtorch {version}"));
    run.hardware.devices.join(", ") + &peak.unwrap_or_default() + &libtorch.unwrap_or_default()
}

fn compare(run: &Snapshot, reference: &Snapshot, tolerance: f64) -> Result<String, Failure> {
    let loss = |step: &Step| step.loss.map_or(f64::NAN, |loss| loss.0);
    let losses = |run: &Snapshot| run.steps.iter().map(loss).collect::<Vec<_>>();
    let (found, expected) = (losses(run), losses(reference));
    let close = |(found, expected): (&f64, &f64)| (found - expected).abs() <= tolerance * expected;
    if found.len() != expected.len() || !found.iter().zip(&expected).all(close) {
        let problem = format!("the losses are {found:.5?}, and on one CPU rank {expected:.5?}");
        return Err(Failure::run(problem));
    }
    let mut pairs = run.modules.iter().zip(&reference.modules);
    if let Some((row, _)) = pairs.find(|(row, same)| row.flops != same.flops) {
        let problem = format!("the FLOPs of `{}` are not those on one CPU rank", row.info.path);
        return Err(Failure::run(problem));
    }
    Ok(format!("same losses and FLOPs on {}", run.hardware.devices.join(", ")))
}
