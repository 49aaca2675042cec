//! Has a running CPython execute some code, by way of ptrace.
//!
//! The main thread is stopped for two calls: `mmap`, for a page to hold the code, and
//! `Py_AddPendingCall`, which needs no GIL. The interpreter then runs the code between two bytecodes,
//! as it does a signal handler.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use goblin::elf::{Elf, program_header};
use libc::{c_int, c_uint, c_void, user_regs_struct};
use procfs::process::{MMapPath, Process};

/// The registers of every vector extension. The thread may be in the middle of a kernel.
const NT_X86_XSTATE: usize = 0x202;
const LARGEST_XSTATE: usize = 1 << 16;
/// Code may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;
const DIRECTION_FLAG: u64 = 1 << 10;
/// A call takes microseconds, unless it waits for a lock that the stopped thread itself holds.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A thread that waits for a disk cannot stop until that answers.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// Call this on a thread that then ends: only that lets go of a process which did not stop in
/// time. Such a process is left as it was, and the error is an `io::ErrorKind::TimedOut`.
pub fn run_python(pid: u32, code: &str) -> Result<()> {
    // Each match is read whole, and CUDA's libraries begin with `libc` too.
    let is_libc =
        |name: &str| ["libc.so", "libc-2.", "ld-musl"].iter().any(|it| name.starts_with(it));
    let [mmap] = find_functions(pid, ["mmap"], is_libc)?;
    let is_python = |name: &str| name.starts_with("libpython");
    let [add_pending_call, run_string] =
        find_functions(pid, ["Py_AddPendingCall", "PyRun_SimpleString"], is_python)?;
    let code = [code.as_bytes(), &[0]].concat();
    let mut thread = StoppedThread::stop(pid)?;
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let page =
        thread.call(mmap, [0, code.len() as u64, access as u64, flags as u64, u64::MAX, 0])?;
    ensure!(page != u64::MAX, "it has no memory left");
    thread.memory.write_all_at(&code, page)?;
    let status = thread.call(add_pending_call, [run_string, page, 0, 0, 0, 0])?;
    ensure!(status as c_int == 0, "its queue of pending calls is full");
    Ok(())
}

/// The addresses of functions that the executable, or a library with such a name, exports.
fn find_functions<const N: usize>(
    pid: u32,
    names: [&str; N],
    is_library: fn(&str) -> bool,
) -> Result<[u64; N]> {
    let process = Process::new(pid as i32)?;
    let (executable, mut seen) = (process.exe()?, Vec::new());
    for map in process.maps()? {
        let MMapPath::Path(path) = map.pathname else { continue };
        let is_wanted = path == executable
            || is_library(&path.file_name().unwrap_or_default().to_string_lossy());
        if !is_wanted || map.offset != 0 || seen.contains(&path) {
            continue;
        }
        // A file that an upgrade has replaced is listed as deleted, so no other is read in its place.
        let file = match path == executable {
            true => format!("/proc/{pid}/exe"),
            false => format!("/proc/{pid}/root{}", path.display()),
        };
        let bytes = fs::read(file).with_context(|| format!("cannot read {}", path.display()))?;
        seen.push(path);
        let elf = Elf::parse(&bytes)?;
        let mut segments =
            elf.program_headers.iter().filter(|it| it.p_type == program_header::PT_LOAD);
        let base =
            map.address.0.wrapping_sub(segments.next().map_or(0, |it| it.p_vaddr - it.p_offset));
        let addresses = names.map(|name| {
            let mut defined = elf.dynsyms.iter().filter(|it| it.is_function() && it.st_shndx != 0);
            let symbol = defined.find(|it| elf.dynstrtab.get_at(it.st_name) == Some(name));
            symbol.map_or(0, |symbol| base.wrapping_add(symbol.st_value))
        });
        if !addresses.contains(&0) {
            return Ok(addresses);
        }
    }
    bail!("it does not export {}", names.join(" and "))
}

/// A process's main thread, which goes on exactly as it was when this is dropped.
struct StoppedThread {
    pid: c_int,
    memory: File,
    /// The thread's own registers, once they have been read.
    saved: Option<(user_regs_struct, Vec<u8>)>,
    /// The signals that came meanwhile, which are sent again afterwards.
    signals: Vec<c_int>,
}

impl StoppedThread {
    fn stop(pid: u32) -> Result<Self> {
        let memory = File::options().write(true).open(format!("/proc/{pid}/mem"))?;
        let mut thread = Self { pid: pid as c_int, memory, saved: None, signals: Vec::new() };
        thread.ask(libc::PTRACE_SEIZE, 0).context("ptrace failed")?;
        thread.ask(libc::PTRACE_INTERRUPT, 0)?;
        // A signal that was already on its way is delivered as if nobody were watching.
        let deadline = Some(Instant::now() + STOP_TIMEOUT);
        while let signal @ 1.. =
            thread.wait(deadline)?.ok_or(io::Error::from(io::ErrorKind::TimedOut))?
        {
            thread.ask(libc::PTRACE_CONT, signal)?;
            thread.ask(libc::PTRACE_INTERRUPT, 0)?;
        }
        let mut vectors = vec![0; LARGEST_XSTATE];
        let length = thread.vector_registers(libc::PTRACE_GETREGSET, &mut vectors)?;
        vectors.truncate(length);
        thread.saved = Some((thread.registers()?, vectors));
        Ok(thread)
    }

    /// Calls a C function in the thread. It returns to address 0, which stops the thread again.
    fn call(&mut self, function: u64, arguments: [u64; 6]) -> Result<u64> {
        let mut registers = self.saved.as_ref().context("the thread is not stopped")?.0;
        let [rdi, rsi, rdx, rcx, r8, r9] = arguments;
        let rsp = ((registers.rsp - RED_ZONE - 64) & !15) - 8;
        self.memory.write_all_at(&[0; 8], rsp)?;
        // Without a system call's number, the kernel will not restart one that was under way.
        let (orig_rax, eflags) = (u64::MAX, registers.eflags & !DIRECTION_FLAG);
        registers = user_regs_struct {
            rdi,
            rsi,
            rdx,
            rcx,
            r8,
            r9,
            rsp,
            rip: function,
            rax: 0,
            orig_rax,
            eflags,
            ..registers
        };
        self.set_registers(registers)?;
        let deadline = Instant::now() + CALL_TIMEOUT;
        loop {
            self.ask(libc::PTRACE_CONT, 0)?;
            let mut signal = self.wait(Some(deadline))?;
            if signal.is_none() {
                self.ask(libc::PTRACE_INTERRUPT, 0)?;
                signal = self.wait(None)?;
            }
            match signal.unwrap_or(0) {
                libc::SIGSEGV => {
                    let registers = self.registers()?;
                    ensure!(registers.rip == 0, "a call in it failed");
                    return Ok(registers.rax);
                }
                0 => ensure!(Instant::now() < deadline, "a call in it did not return"),
                signal => self.signals.push(signal),
            }
        }
    }

    /// Waits for a stop until the deadline. Returns the signal that caused it, or 0.
    fn wait(&self, deadline: Option<Instant>) -> Result<Option<c_int>> {
        let mut status = 0;
        loop {
            let flags = libc::__WALL | if deadline.is_some() { libc::WNOHANG } else { 0 };
            // SAFETY: the call writes only `status`.
            match unsafe { libc::waitpid(self.pid, &raw mut status, flags) } {
                0 if deadline.is_some_and(|it| Instant::now() > it) => return Ok(None),
                0 => sleep(Duration::from_micros(50)),
                -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
                -1 => return Err(io::Error::last_os_error().into()),
                _ if !libc::WIFSTOPPED(status) => bail!("it has ended"),
                _ if status >> 16 == libc::PTRACE_EVENT_STOP => return Ok(Some(0)),
                _ => return Ok(Some(libc::WSTOPSIG(status))),
            }
        }
    }

    /// Makes a request that takes at most a number.
    fn ask(&self, request: c_uint, number: c_int) -> io::Result<()> {
        // SAFETY: such requests touch no memory of this process.
        unsafe { self.ptrace(request, 0, null_mut::<c_void>().with_addr(number as usize)) }
    }

    fn registers(&self) -> io::Result<user_regs_struct> {
        // SAFETY: the struct holds only integers, and is the one that the request fills.
        unsafe {
            let mut registers: user_regs_struct = std::mem::zeroed();
            self.ptrace(libc::PTRACE_GETREGS, 0, (&raw mut registers).cast()).and(Ok(registers))
        }
    }

    fn set_registers(&self, mut registers: user_regs_struct) -> io::Result<()> {
        // SAFETY: the struct is the one that the request reads.
        unsafe { self.ptrace(libc::PTRACE_SETREGS, 0, (&raw mut registers).cast()) }
    }

    /// Reads or writes the vector registers, and returns their size.
    fn vector_registers(&self, request: c_uint, bytes: &mut [u8]) -> io::Result<usize> {
        let mut area = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel keeps within the area, which outlives the call.
        unsafe { self.ptrace(request, NT_X86_XSTATE, (&raw mut area).cast()) }.and(Ok(area.iov_len))
    }

    /// # Safety
    /// `data` must be what the request expects.
    unsafe fn ptrace(&self, request: c_uint, address: usize, data: *mut c_void) -> io::Result<()> {
        // SAFETY: by this function's contract.
        match unsafe { libc::ptrace(request as _, self.pid, address, data) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        if let Some((registers, mut vectors)) = self.saved.take() {
            let _ = self.vector_registers(libc::PTRACE_SETREGSET, &mut vectors);
            let _ = self.set_registers(registers);
        }
        let _ = self.ask(libc::PTRACE_DETACH, 0);
        for &signal in &self.signals {
            // SAFETY: the call touches no memory.
            unsafe { libc::kill(self.pid, signal) };
        }
    }
}
