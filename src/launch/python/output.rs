//! A job's output behind a screen. It goes through a pipe to a process of its own, the log writer,
//! so that neither a full disk nor the supervisor's death fails the job's next `print`.

use std::io::{self, PipeWriter, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use super::log_writer::FILE_VARIABLE;
use crate::redact;
use crate::supervisor::launcher::RunContext;

/// The writer ignores the signals that a scheduler sends to every process, since the job may print
/// while it handles them. If the writer is killed, `cat` keeps the pipe open and empty.
const WRITER_SCRIPT: &str = r#"trap '' HUP INT QUIT TERM USR1 USR2 XFSZ
"$DSTOP_LOG_WRITER" run -- log-writer
exec cat >/dev/null"#;

/// Returns the log file's path.
pub fn capture(context: &RunContext, job: &mut Command) -> io::Result<PathBuf> {
    let file = context.dir.join("output.log");
    let pipe = start_writer(context, &file)?;
    job.stdout(pipe.try_clone()?).stderr(pipe);
    if env::var_os("PYTHONUNBUFFERED").is_none() {
        job.env("PYTHONUNBUFFERED", "1");
    }
    Ok(file)
}

fn start_writer(context: &RunContext, file: &Path) -> io::Result<PipeWriter> {
    let (job_output, pipe) = io::pipe()?;
    let (mut lines, writer_output) = io::pipe()?;
    // The writer has other arguments, so it learns the secrets among these from its environment.
    let secrets = redact::known_secrets().iter().enumerate();
    let mut writer = Command::new("/bin/sh")
        .args(["-c", WRITER_SCRIPT])
        .env("DSTOP_LOG_WRITER", env::current_exe()?)
        .env(FILE_VARIABLE, file)
        .envs(secrets.map(|(number, secret)| (format!("DSTOP_{number}_SECRET"), secret)))
        .process_group(0)
        .stdin(job_output)
        .stdout(writer_output)
        .stderr(Stdio::null())
        .spawn()?;
    thread::spawn(move || writer.wait());
    // The writer sends an empty line once it is ready.
    lines.read_exact(&mut [0])?;
    context.link.capture(None, lines, |_| None);
    Ok(pipe)
}
