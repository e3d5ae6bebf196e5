//! The other side of a measurement: this program again, with the same command line.
//!
//! Parent and child talk in lines over the child's standard input and output. The child shares the
//! parent's stderr, where it reports its own failures.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

/// Enough to register and fill a pool of many gigabytes.
const PATIENCE: Duration = Duration::from_secs(600);

/// Killed when dropped, or when the thread that spawned it ends in any way, even while frozen.
pub struct Child {
    process: process::Child,
    lines: mpsc::Receiver<String>,
}

impl Child {
    pub fn spawn() -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program")?;
        let mut command = Command::new(program);
        command.arg("--as-child").args(std::env::args_os().skip(1));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let parent = rustix::process::getpid();
        let die_with_parent = move || {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            match rustix::process::getppid() {
                Some(pid) if pid == parent => Ok(()),
                _ => Err(rustix::io::Errno::SRCH.into()),
            }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        let mut process = command.spawn().context("cannot start a child process")?;
        let output = BufReader::new(process.stdout.take().context("the child has no output")?);
        let (forward, lines) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| forward.send(line))
        });
        Ok(Self { process, lines })
    }

    pub fn say(&mut self, line: &str) -> Result<()> {
        let input = self.process.stdin.as_mut().context("the child has no input")?;
        input.write_all(format!("{line}\n").as_bytes()).context("cannot reach the child process")
    }

    pub fn expect(&mut self, expected: &str) -> Result<()> {
        let line = self.hear()?;
        ensure!(line == expected, "the child process said {line:?} instead of {expected:?}");
        Ok(())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        rustix::process::kill_process(Pid::from_child(&self.process), signal)
            .context("cannot signal the child process")
    }

    /// Returns once every thread of it has stopped.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.process)), changes)?;
        Ok(())
    }

    /// Waits until a killed child has let go of everything.
    pub fn reap(&mut self) -> Result<()> {
        self.process.wait().map(drop).context("cannot wait for the child process")
    }

    pub fn hear(&mut self) -> Result<String> {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => Ok(line),
            Err(RecvTimeoutError::Timeout) => bail!("the child process is silent for {PATIENCE:?}"),
            Err(_) => bail!("the child process ended with {}", self.process.wait()?),
        }
    }

    /// Adds the child's fate to an error that it may have caused.
    pub fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        // Its sockets close a moment before it can be waited for.
        match self.lines.recv_timeout(Duration::from_millis(200)) {
            Err(RecvTimeoutError::Disconnected) => match self.process.wait() {
                Ok(status) => error.context(format!("the child process ended with {status}")),
                Err(_) => error,
            },
            _ => error,
        }
    }
}

/// In the child: the parent's next line.
pub fn hear_parent() -> Result<String> {
    Ok(std::io::stdin().lines().next().context("the parent process has gone")??)
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
