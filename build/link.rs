//! Makes the shim's library reachable from Rust.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{Result, SHIM, failed_at, run};

const NO_BINUTILS: &str =
    "dstop needs `ar` and `nm`: install binutils (Debian and Ubuntu: apt install binutils).";

/// Embeds the library behind functions that load it at their first call; see loader.c. The
/// binary then needs no path to it, in this crate or in one that depends on it.
pub fn lazily(compiler: &OsStr, library: &Path, out: &Path) -> Result<()> {
    let loader = Path::new(SHIM).join("loader");
    let template = loader.join("forward.S");
    let mut assembly = fs::read_to_string(&template).map_err(failed_at(&template))?;
    assembly.extend(functions(library)?.iter().map(|name| format!("FORWARD {name}\n")));
    let generated = out.join("forward.S");
    fs::write(&generated, assembly).map_err(failed_at(&generated))?;
    fs::copy(library, out.join("shim.so")).map_err(failed_at(library))?;

    let source = loader.join("loader.c").canonicalize().map_err(failed_at(&loader))?;
    let mut compile = Command::new(compiler);
    compile.args(["-c", "-O2", "-fPIC", "-Wall", r#"-DSHIM="shim.so""#, "forward.S", "-xc"]);
    run(compile.arg(source).current_dir(out), "The C++ compiler failed on dstop's loader.")?;
    let archive = ["crs", "libdstop_loader.a", "forward.o", "loader.o"];
    run(Command::new("ar").args(archive).current_dir(out), NO_BINUTILS)?;
    println!("cargo::rustc-link-search=native={}", out.display());
    // Link the whole archive: tch comes after it on the linker's line, too late to pull symbols in.
    println!("cargo::rustc-link-lib=static:+whole-archive=dstop_loader");
    Ok(())
}

/// Links the library by its full path, on processors that forward.S does not cover.
pub fn directly(library: &Path) {
    let (dir, file) =
        (library.parent().unwrap_or(library), library.file_name().unwrap_or_default());
    println!("cargo::rustc-link-search=native={}", dir.display());
    println!("cargo::rustc-link-lib=dylib:+verbatim={}", file.display());
}

/// The library's functions that have C linkage.
fn functions(library: &Path) -> Result<Vec<String>> {
    let listing = Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library).output();
    let listing = listing.ok().filter(|listing| listing.status.success()).ok_or(NO_BINUTILS)?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    let names = listing.lines().filter_map(|line| Some(line.split_once(" T ")?.1));
    Ok(names.filter(|name| !name.starts_with('_')).map(String::from).collect())
}
