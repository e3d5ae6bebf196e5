//! Sending without a copy. It shows from outside in one way: a pool that is sent from stays held
//! until the reader has taken the bytes, and not just until they are in the socket's buffer.

mod support;

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use kvferry_transport::{Completion, Link, LinkKind};
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, Uid};
use support::*;

fn pair(zero_copy: Option<bool>, sockets: (TcpStream, TcpStream)) -> Pair {
    let mut options = options(LinkKind::Tcp);
    options.zero_copy = zero_copy;
    let mut pair = Pair::unconnected(&options);
    pair.connect(LANE, sockets);
    pair
}

fn transfer_plenty(pair: &mut Pair) {
    for _ in 0..5 {
        let runs = [
            block(0, MIB),
            strided(MIB, 4 * KIB, 128),
            strided(2 * MIB, 64, 999),
            block(3 * MIB, 9),
        ];
        let reads = runs.map(|run| pair.submit(LANE, vec![run]));
        reads.iter().for_each(|read| pair.finish(read));
        pair.reader.assert_matches_image();
        reads.iter().for_each(|read| pair.write_canary(read));
    }
}

/// Has the server send what fits in its socket's buffer and not in the frozen reader's, and drops
/// its pool. Returns whether that stays held.
fn stall(pair: &mut Pair) -> (Read, Receiver<()>, bool) {
    let read = pair.submit(LANE, vec![block(0, MIB)]);
    pair.reader.poll(Duration::ZERO);
    pair.server.poll_for(Duration::from_millis(200));
    let freed = pair.server.drop_pool();
    pair.server.poll_for(Duration::from_millis(200));
    let held = !is_freed(&freed);
    (read, freed, held)
}

fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status().expect("iproute2");
    assert!(status.success(), "ip {arguments}");
}

/// Runs `work` on a thread with a new network namespace, which lasts as long as its sockets.
fn in_new_namespace<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let isolated = || {
        // SAFETY: it changes only the network that this thread sees.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "this test needs root");
        work()
    };
    std::thread::scope(|scope| scope.spawn(isolated).join().unwrap())
}

/// Connects, with room for a whole chunk at the sender and little at the reader.
fn connect(listener: &TcpListener) -> (TcpStream, TcpStream) {
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    sockopt::set_socket_recv_buffer_size(&near, 64 << 10).unwrap();
    sockopt::set_socket_send_buffer_size_force(&far, 4 << 20).unwrap();
    (near, far)
}

fn sockets_over_veth() -> (TcpStream, TcpStream) {
    in_new_namespace(|| {
        let thread = rustix::thread::gettid().as_raw_nonzero();
        let listener = in_new_namespace(|| {
            ip(&format!("link add far type veth peer name near netns {thread}"));
            ip("address add 192.0.2.2/24 dev far");
            ip("link set far up");
            TcpListener::bind("192.0.2.2:0").unwrap()
        });
        ip("address add 192.0.2.1/24 dev near");
        ip("link set near up");
        connect(&listener)
    })
}

#[test]
fn forced_zero_copy_moves_the_right_bytes_and_lets_go_of_a_revoked_pool() {
    let mut pair = pair(Some(true), sockets());
    transfer_plenty(&mut pair);
    let (_read, freed, _) = stall(&mut pair);
    pair.server.port().revoke(pair.source);
    pair.server.poll_until(|_| is_freed(&freed));
}

#[test]
#[ignore = "needs root"]
fn privileged_zero_copy_holds_the_pool_until_the_reader_has_the_bytes() {
    let mut pair = pair(None, sockets_over_veth());
    transfer_plenty(&mut pair);
    let (read, freed, held) = stall(&mut pair);
    assert!(held);
    pair.finish(&read);
    pair.reader.assert_matches_image();
    pair.poll_until(|_| is_freed(&freed));
}

#[test]
#[ignore = "needs root"]
fn privileged_pinned_pages_come_back_without_the_peer() {
    let ways: [fn(&mut Pair); 3] = [
        |pair| pair.server.port.as_mut().unwrap().revoke(pair.source),
        |pair| pair.server.port().fence(LANE),
        |pair| pair.server.port = None,
    ];
    for let_go in ways {
        let (near, far) = sockets_over_veth();
        let _inherited_by_a_child = far.try_clone().unwrap();
        let mut pair = pair(None, (near, far));
        let (read, freed, held) = stall(&mut pair);
        assert!(held);
        let_go(&mut pair);
        pair.server.poll_until(|_| is_freed(&freed));
        assert_eq!(pair.wait(&read), Completion::Interrupted);
    }
}

#[test]
#[ignore = "needs root"]
fn privileged_sends_copy_on_loopback_and_when_told_to() {
    let loopback = connect(&TcpListener::bind("127.0.0.1:0").unwrap());
    for (zero_copy, sockets) in [(None, loopback), (Some(false), sockets_over_veth())] {
        let (_read, _freed, held) = stall(&mut pair(zero_copy, sockets));
        assert!(!held);
    }
}

#[test]
#[ignore = "needs root"]
fn privileged_sends_fall_back_to_copies_under_a_small_memlock_limit() {
    let sockets = sockets_over_veth();
    // The limit is the whole process's, but it does not bind the other tests, which stay root.
    let limit = rustix::process::getrlimit(Resource::Memlock);
    rustix::process::setrlimit(Resource::Memlock, Rlimit { current: Some(256 << 10), ..limit })
        .unwrap();
    let as_nobody = || {
        let nobody = Uid::from_raw(65534);
        rustix::thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
        let mut pair = pair(None, sockets);
        let description = pair.server.transport.describe(LinkKind::Tcp).unwrap();
        assert!(!description.contains("epoll"), "{description}");
        let (read, _freed, held) = stall(&mut pair);
        // Linux 6.12 does not charge these sends to the limit, and so has no cause to fall back.
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        if !release.starts_with("6.") {
            assert!(!held);
        }
        pair.finish(&read);
        pair.reader.assert_matches_image();
    };
    std::thread::spawn(as_nobody).join().unwrap();
}
