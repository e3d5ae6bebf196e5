//! A [`Node`] in another process, which can be frozen and killed.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use kvferry::{ErrorKind, Phase, Session};
use rustix::process::{Pid, Signal, WaitOptions};

use super::node::fresh_id;
use super::process::{is_isolated, run_again};
use super::{BLOCK_BYTES, BLOCKS, Node, PATIENCE, Side, builder, outcome, reaches};

/// The test binary, run again. It takes one order a line, and is killed when this is dropped.
///
/// Start it from the test's own thread, inside [`isolated`](super::isolated).
pub struct Peer {
    child: Child,
    orders: BufReader<UnixStream>,
    address: Option<SocketAddr>,
    spare: u32,
}

impl Peer {
    pub fn prefill() -> Self {
        Self::start(Some("127.0.0.1:0".parse().unwrap()), BLOCKS, BLOCK_BYTES)
    }

    pub fn decode() -> Self {
        Self::start(None, BLOCKS, BLOCK_BYTES)
    }

    /// A prefill node if it is to `listen`, else a decode node.
    pub fn start(listen: Option<SocketAddr>, blocks: u32, block_bytes: usize) -> Self {
        assert!(is_isolated(), "only a test inside `isolated` can start a peer");
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let place = listen.map_or("nowhere".into(), |address| address.to_string());
        let mut command = run_again(&format!("{place} {blocks} {block_bytes}"));
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
        drop(command);
        let mut peer = Self { child, orders: BufReader::new(ours), address: None, spare: blocks };
        peer.address = peer.ask("address", 0, &[]).parse().ok();
        peer
    }

    pub fn address(&self) -> SocketAddr {
        self.address.expect("only a prefill peer listens")
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Returns once every thread of the peer has stopped.
    pub fn freeze(&self) {
        rustix::process::kill_process(self.pid(), Signal::STOP).unwrap();
        let status = rustix::process::waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
        assert!(status.is_some_and(|(_, status)| status.stopped()), "the peer has died");
    }

    pub fn resume(&self) {
        rustix::process::kill_process(self.pid(), Signal::CONT).unwrap();
    }

    /// SIGKILL.
    pub fn kill(self) {}

    /// As [`Node::send`].
    #[track_caller]
    pub fn send(&mut self, id: u64, blocks: &[u32]) {
        self.ask("send", id, blocks);
    }

    /// Like [`send`](Self::send), but the send is never finished, so it can only fail.
    #[track_caller]
    pub fn push(&mut self, id: u64, blocks: &[u32]) {
        self.ask("push", id, blocks);
    }

    /// As [`Node::recv`].
    #[track_caller]
    pub fn recv(&mut self, id: u64, from: SocketAddr, blocks: &[u32]) {
        self.ask(&format!("recv@{from}"), id, blocks);
    }

    /// As [`Node::assert_receives`].
    #[track_caller]
    pub fn assert_receives(&mut self, id: u64, blocks: &[u32]) {
        self.ask("assert_receives", id, blocks);
    }

    /// As [`Node::reuse`].
    #[track_caller]
    pub fn reuse(&mut self, id: u64, blocks: &[u32]) {
        self.ask("reuse", id, blocks);
    }

    #[track_caller]
    pub fn abort(&mut self, id: u64) {
        self.ask("abort", id, &[]);
    }

    /// As [`reaches`].
    #[track_caller]
    pub fn reaches(&mut self, id: u64, phase: Phase) {
        self.ask("reaches", id, &[phase.code().into()]);
    }

    /// Waits for a session's outcome. An error is its kind and its text.
    #[track_caller]
    pub fn outcome(&mut self, id: u64) -> Result<(), (ErrorKind, String)> {
        let reply = self.ask("outcome", id, &[]);
        let Some((code, text)) = reply.split_once(' ') else { return Ok(()) };
        Err((ErrorKind::from_code(code.parse().unwrap()), text.into()))
    }

    /// As [`Node::audit`].
    #[track_caller]
    pub fn audit(&mut self) {
        self.ask("audit", 0, &[]);
    }

    /// As [`Node::probe`], with `node` on the other side, whichever that is.
    #[track_caller]
    pub fn probe(&mut self, node: &Node) {
        let (id, ours, theirs) = (fresh_id(), [node.spare], [self.spare]);
        if let Some(address) = self.address {
            self.send(id, &theirs);
            node.assert_receives(&node.recv(id, address, &ours), &ours);
        } else {
            node.send(id, &ours);
            self.recv(id, node.address(), &theirs);
            self.assert_receives(id, &theirs);
        }
    }

    /// As [`settle`](super::settle).
    #[track_caller]
    pub fn settle(&mut self, node: &Node) {
        self.probe(node);
        self.audit();
        node.audit();
    }

    #[track_caller]
    fn ask(&mut self, order: &str, id: u64, numbers: &[u32]) -> String {
        let numbers: String = numbers.iter().map(|number| format!(" {number}")).collect();
        self.orders.get_mut().write_all(format!("{order} {id}{numbers}\n").as_bytes()).unwrap();
        let mut reply = String::new();
        let read = self.orders.read_line(&mut reply);
        assert!(reply.ends_with('\n'), "the peer failed at `{order} {id}`: {read:?}");
        reply.trim().into()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The peer's side. A failed check ends the process, which the test then notices.
pub(super) fn serve(role: &str) {
    let [place, blocks, block_bytes] = role.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{role:?} does not describe a peer");
    };
    let engine = match place {
        "nowhere" => builder(Side::Decode),
        address => builder(Side::Prefill).listen(address),
    };
    let node = Node::sized(engine, blocks.parse().unwrap(), block_bytes.parse().unwrap());
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let mut sessions = HashMap::new();
    for line in BufReader::new(&socket).lines().map_while(Result::ok) {
        let reply = obey(&node, &mut sessions, &line).unwrap_or_default();
        (&socket).write_all(format!("{reply}\n").as_bytes()).unwrap();
    }
}

fn obey(node: &Node, sessions: &mut HashMap<u64, Session>, line: &str) -> Option<String> {
    let mut words = line.split(' ');
    let (order, id) = (words.next().unwrap(), words.next().unwrap().parse().unwrap());
    let numbers: Vec<u32> = words.map(|word| word.parse().unwrap()).collect();
    match order.split_once('@').unwrap_or((order, "")) {
        ("address", _) => return node.engine.local_addr().map(|address| address.to_string()),
        ("send", _) => drop(sessions.insert(id, node.send(id, &numbers).into())),
        ("push", _) => {
            node.fill(id, &numbers);
            let tx = node.cache.send_later(id).start_on(&node.queue).unwrap();
            tx.push(numbers, .., None).unwrap();
            sessions.insert(id, tx.into());
        }
        ("recv", from) => {
            sessions.insert(id, node.recv(id, from.parse().unwrap(), &numbers).into());
        }
        ("assert_receives", _) => node.assert_receives(&sessions[&id], &numbers),
        ("reuse", _) => node.reuse(&sessions[&id], &numbers),
        ("abort", _) => drop(sessions[&id].abort()),
        ("reaches", _) => reaches(&sessions[&id], Phase::from_code(numbers[0] as u8).unwrap()),
        ("outcome", _) => {
            let error = outcome(&sessions[&id]).err()?;
            return Some(format!("{} {error}", error.kind().code()));
        }
        ("audit", _) => node.audit(),
        _ => panic!("{line:?} is no order"),
    }
    None
}
