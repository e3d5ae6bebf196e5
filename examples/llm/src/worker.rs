//! The decode process as prefill sees it. Its pipes stand in for a serving router.

use std::io::{BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::generate::Step;
use crate::options::Settings;

/// All that decode is told. Of the prompt it learns only the length.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub id: u64,
    /// Every prefill shard, in order.
    pub prefill_addresses: Vec<String>,
    pub secret: [u8; 32],
    pub prompt_tokens: usize,
    pub settings: Settings,
}

pub struct Worker {
    process: Child,
    /// Stays open, because decode takes its closing for the death of this process.
    requests: ChildStdin,
    steps: BufReader<ChildStdout>,
}

impl Worker {
    pub fn start(model_folder: &Path) -> Result<Self> {
        let mut process = Command::new(std::env::current_exe()?)
            .args(["--decode-worker", "--model"])
            .arg(model_folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the decode process")?;
        let requests = process.stdin.take().expect("stdin is piped");
        let steps = BufReader::new(process.stdout.take().expect("stdout is piped"));
        Ok(Self { process, requests, steps })
    }

    pub fn submit(&mut self, request: &Request) -> Result<()> {
        let line = serde_json::to_string(request)?;
        if let Err(error) = writeln!(self.requests, "{line}") {
            self.check_exit()?;
            return Err(error).context("cannot reach the decode process");
        }
        Ok(())
    }

    /// Returns `None` once the process has ended well.
    pub fn next_step(&mut self) -> Result<Option<Step>> {
        let step = Step::read_from(&mut self.steps);
        if !matches!(step, Ok(Some(_))) {
            self.check_exit()?;
        }
        step.context("cannot read from the decode process")
    }

    /// Lets prefill stop computing for a process that has died.
    pub fn check_alive(&mut self) -> Result<()> {
        self.process.try_wait()?.map_or(Ok(()), |_| self.check_exit())
    }

    fn check_exit(&mut self) -> Result<()> {
        let status = self.process.wait()?;
        ensure!(status.success(), "the decode process failed ({status})");
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These fail only if the process is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
