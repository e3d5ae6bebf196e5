//! Tests in a process of their own, and what a process holds.

use std::fs;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{PTracer, Signal};

use super::{PATIENCE, TestMemory, peer};

const ROLE: &str = "KVFERRY_TEST_ROLE";

/// Runs `test` in a fresh process, and checks that it leaves no thread or descriptor behind. That
/// process may start [`Peer`](super::Peer)s, and change its limits, namespace or CUDA double.
///
/// It must be all that the test function does, since the function runs again in each child.
pub fn isolated(test: impl FnOnce()) {
    isolated_with(&[], test);
}

/// Like [`isolated`], for a test that means to take so long.
pub fn isolated_for(time: Duration, test: impl FnOnce()) {
    in_own_process(&[], time, || leaves_nothing(test));
}

/// Like [`isolated`], with these variables set: for a test that suits one link or kind of memory.
pub fn isolated_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    isolated_unchecked(variables, || leaves_nothing(test));
}

/// Like [`isolated_with`], for a test that is meant to leak.
pub fn isolated_unchecked(variables: &[(&str, &str)], test: impl FnOnce()) {
    in_own_process(variables, Duration::ZERO, test);
}

fn leaves_nothing(test: impl FnOnce()) {
    if TestMemory::chosen() == TestMemory::Cuda {
        drop(TestMemory::Cuda.allocate(1));
    }
    let before = Resources::now();
    test();
    before.assert_restored();
}

fn in_own_process(variables: &[(&str, &str)], time: Duration, test: impl FnOnce()) {
    let Ok(role) = std::env::var(ROLE) else { return supervise(variables, time + 5 * PATIENCE) };
    // Where Yama restricts tracing, the `local` link needs this to read foreign memory.
    let family = match role.as_str() {
        "test" => Some(rustix::process::getpid()),
        _ => rustix::process::getppid(),
    };
    let _ = rustix::process::set_ptracer(PTracer::ProcessID(family.unwrap()));
    if role == "test" { test() } else { peer::serve(&role) }
}

/// A command that runs the calling test again in `role`, and dies with the calling thread.
pub(super) fn run_again(role: &str) -> Command {
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([thread.name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    let die_with_parent =
        || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.env(ROLE, role).pre_exec(die_with_parent) };
    command
}

pub(super) fn is_isolated() -> bool {
    std::env::var_os(ROLE).is_some()
}

fn supervise(variables: &[(&str, &str)], limit: Duration) {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut child = run_again("test")
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    let (report, printed) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        report.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    let text = printed.recv_timeout(limit).unwrap_or_else(|_| {
        child.kill().unwrap();
        format!("{}\nthe test hung, and was killed", printed.recv().unwrap())
    });
    let status = child.wait().unwrap();
    assert!(status.success() && text.contains(" 1 passed"), "{status}\n{text}");
    print!("{text}");
}

/// Runs a tool such as `ip` or `nft`, which must succeed, and returns what it printed.
#[track_caller]
pub fn run(command_line: &str) -> String {
    let mut words = command_line.split_whitespace();
    let output = match Command::new(words.next().unwrap()).args(words).output() {
        Ok(output) => output,
        Err(cause) => panic!("cannot run `{command_line}`: {cause}"),
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`{command_line}` failed: {complaint}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The names of this process's threads, sorted.
pub fn thread_names() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    let mut names: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    names.sort();
    names
}

/// The threads and descriptors of this process, less those that a CUDA driver keeps for good.
#[derive(Debug, PartialEq, Eq)]
pub struct Resources {
    pub threads: Vec<String>,
    pub descriptors: Vec<String>,
}

impl Resources {
    pub fn now() -> Self {
        let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
        let mut descriptors: Vec<_> = targets.map(|target| target.display().to_string()).collect();
        descriptors.sort();
        let mut threads = thread_names();
        threads.retain(|name| name.starts_with("kvferry") || name.starts_with("iou-"));
        descriptors.retain(|target| !target.contains("nvidia") && !target.contains("cuda"));
        Self { threads, descriptors }
    }

    /// Waits until the process holds what it held then.
    #[track_caller]
    pub fn assert_restored(&self) {
        let deadline = Instant::now() + PATIENCE;
        while Self::now() != *self && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        assert_eq!(Self::now(), *self, "something was left behind");
    }
}
