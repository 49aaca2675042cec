//! Fetches libtorch and compiles the C++ that binds it, so that `cargo build` is the whole set-up.
//!
//! tch's `doc-only` feature stops torch-sys from building anything; its sources are compiled here
//! instead, into a user cache that every profile and checkout shares.

mod compile;
mod libtorch;
mod link;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use compile::Compiler;
use libtorch::Libtorch;

type Result<T> = std::result::Result<T, String>;

const SHIM: &str = "src/engine/ffi/cpp";
const TORCH_SYS: &str = "torch-sys-0.24.0";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build");
    // `include_dir!` alone would miss a file that is added to the agent.
    println!("cargo::rerun-if-changed=assets/agent");
    if env::var_os("CARGO_FEATURE_ENGINE").is_some()
        && let Err(message) = build_engine()
    {
        println!("cargo::error={}", message.lines().next().unwrap_or_default());
        eprintln!("{message}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn build_engine() -> Result<()> {
    println!("cargo::rerun-if-changed={SHIM}");
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    println!("cargo::rerun-if-env-changed=DSTOP_CUDA");
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return Err("dstop's training engine needs Linux: build with --no-default-features to \
                    watch Python jobs and open stored runs."
            .into());
    }
    let cache = cache_dir()?;
    let lock = fs::File::create(cache.join("build.lock")).map_err(failed_at(&cache))?;
    lock.lock().map_err(failed_at(&cache))?;

    let program = compile::find_compiler()?;
    let libtorch = Libtorch::find_or_install(&cache)?;
    // A cleared cache must trigger a new download, not a binary that cannot start.
    println!("cargo::rerun-if-changed={}", libtorch.lib_dir().join("libc10.so").display());
    let compiler = Compiler::new(program.clone(), &libtorch, &cache)?;

    let bindings = torch_sys_dir()?.join("libtch");
    let mut sources =
        vec![bindings.join("torch_api_generated.cpp"), bindings.join("torch_api.cpp")];
    sources.extend(compile::files_ending(Path::new(SHIM), "cpp"));
    let objects = compiler.objects(&sources)?;

    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    compiler.cuda_plugin(&Path::new(SHIM).join("cuda/plugin.cpp"), &out.join("cuda_plugin.so"))?;
    let shim = compiler.shared_library("dstop_shim", &objects, &["torch_cpu", "c10"])?;
    if env::var("CARGO_CFG_TARGET_ARCH").as_deref() == Ok("x86_64") {
        return link::lazily(&program, &shim, &out);
    }
    link::directly(&shim);
    Ok(())
}

fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .filter(|dir| !dir.is_empty())
        .map(PathBuf::from)
        .or_else(|| env::home_dir().map(|home| home.join(".cache")))
        .ok_or("Set HOME or XDG_CACHE_HOME: dstop keeps libtorch in the user's cache folder.")?;
    let dir = base.join("dstop");
    fs::create_dir_all(&dir).map_err(failed_at(&dir))?;
    Ok(dir)
}

/// Finds torch-sys's sources, in cargo's registry if it can: `cargo metadata` cannot run offline
/// from inside a dependency.
fn torch_sys_dir() -> Result<PathBuf> {
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| env::home_dir().map(|home| home.join(".cargo")))
        .unwrap_or_default();
    let registries = fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten().flatten();
    registries
        .map(|registry| registry.path().join(TORCH_SYS))
        .find(|dir| dir.join("libtch").is_dir())
        .or_else(vendored_torch_sys)
        .ok_or(format!(
            "The sources of {TORCH_SYS} were not found: run `cargo fetch`, then build again."
        ))
}

fn vendored_torch_sys() -> Option<PathBuf> {
    let output = Command::new(env::var_os("CARGO")?)
        .args(["metadata", "--format-version=1", "--offline", "--locked", "--filter-platform"])
        .arg(env::var_os("TARGET")?)
        .output()
        .ok()?;
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).ok()?;
    let package = metadata["packages"].as_array()?.iter().find(|p| p["name"] == "torch-sys")?;
    Some(Path::new(package["manifest_path"].as_str()?).parent()?.to_owned())
}

fn failed_at(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |error| format!("Cannot use {}: {error}.", path.display())
}

/// Runs a command. If it fails, the error is `failure` followed by the command's own output.
fn run(command: &mut Command, failure: &str) -> Result<()> {
    match command.output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(format!("{failure}\n{}", String::from_utf8_lossy(&output.stderr))),
        Err(error) => Err(format!("{failure}\n{error}")),
    }
}
