//! What is particular to `tcp`: stalled peers, descriptors, signals and the choice of driver.

mod support;

use std::net::Shutdown;
use std::time::{Duration, Instant};

use kvferry_transport::{Completion, LaneId, Link, LinkKind, Release, Transport};
use support::*;

/// About 1 MiB in pieces that both ends pack into staging buffers.
fn tiny(offset: u32) -> kvferry_transport::Run {
    strided(offset, 128, 8000)
}

#[test]
fn a_reader_that_stops_reading_gives_up_the_servers_buffers() {
    on_each_tcp_driver(|options| {
        let mut options = options.clone();
        options.staging_bytes = 2 << 20;
        let mut frozen = Pair::new(&options);
        let stalled =
            [frozen.submit(LANE, vec![tiny(0)]), frozen.submit(LANE, vec![tiny(2 * MIB)])];
        frozen.reader.poll(Duration::ZERO);
        frozen.server.poll_for(Duration::from_millis(10));

        // Another reader, of the same server.
        let (mut healthy, other) = (Pair::unconnected(&options), LaneId(1));
        std::mem::swap(&mut healthy.server, &mut frozen.server);
        healthy.source = frozen.source;
        healthy.connect(other, sockets());
        healthy.transfer(other, vec![tiny(0)]);
        healthy.transfer(other, vec![tiny(2 * MIB)]);

        frozen.server = healthy.server;
        stalled.iter().for_each(|read| frozen.finish(read));
        frozen.reader.assert_matches_image();
    });
}

#[test]
fn a_frozen_server_does_not_take_all_of_the_readers_buffers() {
    on_each_tcp_driver(|options| {
        let mut pair = Pair::new(options);
        let mut frozen_sockets = Vec::new();
        for lane in [LaneId(1), LaneId(2)] {
            let ((reading, _), (near, far)) = (pair.set_up_lane(), sockets());
            pair.reader.port().attach(lane, reading, near).unwrap();
            frozen_sockets.push(far);
            for _ in 0..20 {
                pair.submit(lane, vec![tiny(2 * MIB)]);
            }
        }
        pair.poll_for(Duration::from_millis(10));
        pair.transfer(LANE, vec![tiny(0)]);
    });
}

#[test]
fn a_revoke_in_mid_reply_fails_the_read_and_spares_the_lane() {
    on_each_tcp_driver(|options| {
        let mut pair = Pair::new(options);
        let reads = [block(0, MIB), block(MIB, MIB)].map(|run| pair.submit(LANE, vec![run]));
        pair.poll_until_begun(&reads[0]);
        pair.server.transport.withdraw(pair.server.pool());
        pair.server.port().revoke(pair.source);
        for read in &reads {
            let Completion::Failed(why) = pair.wait(read) else { panic!("it did not fail") };
            assert!(why.to_string().contains("withdrawn"), "{why}");
        }
        assert!(pair.reader.closed.is_empty() && pair.server.closed.is_empty());
    });
}

#[test]
fn more_cancels_than_the_submission_queue_holds_all_take_effect() {
    on_each_tcp_driver(|options| {
        let mut pair = Pair::unconnected(options);
        let start = |lane| {
            pair.connect(LaneId(lane), sockets());
            (LaneId(lane), pair.submit(LaneId(lane), vec![block(0, KIB)]))
        };
        let reads: Vec<_> = (0..200).map(start).collect();
        pair.reader.poll_for(Duration::from_millis(50));
        reads.iter().for_each(|(lane, read)| pair.reader.port().cancel(*lane, read.id));
        for (_, read) in &reads {
            assert_eq!(pair.reader.wait(read.id), Completion::Interrupted);
        }
        let again =
            |(lane, _): &(LaneId, _)| pair.submit(*lane, vec![block(KIB + lane.0 as u32, 1)]);
        let reads: Vec<_> = reads.iter().map(again).collect();
        reads.iter().for_each(|read| pair.finish(read));
        pair.reader.assert_matches_image();
    });
}

#[test]
fn a_fence_reaches_the_peer_though_a_child_holds_the_socket() {
    on_each_tcp_driver(|options| {
        for reader_fences in [false, true] {
            let (mut pair, (near, far)) = (Pair::unconnected(options), sockets());
            let _inherited = (near.try_clone().unwrap(), far.try_clone().unwrap());
            pair.connect(LANE, (near, far));
            let read = pair.submit(LANE, vec![block(0, MIB)]);
            pair.poll_until_begun(&read);
            let end = if reader_fences { &mut pair.reader } else { &mut pair.server };
            end.port().fence(LANE);
            assert_eq!(pair.wait(&read), Completion::Interrupted);
            pair.poll_until(|pair| pair.server.closed.len() + pair.reader.closed.len() == 2);
        }
    });
}

#[test]
fn a_read_on_the_serving_end_fails() {
    on_each_tcp_driver(|options| {
        let mut pair = Pair::new(options);
        std::mem::swap(&mut pair.reader, &mut pair.server);
        let read = pair.submit(LANE, vec![block(0, KIB)]);
        assert!(matches!(pair.wait(&read), Completion::Failed(_)));
    });
}

#[test]
fn a_send_on_a_broken_connection_raises_no_signal() {
    on_each_tcp_driver(|options| {
        // SAFETY: a zeroed set is empty. A blocked signal stays pending, even if it is ignored.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&mut set, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        }
        let (mut pair, (near, far)) = (Pair::unconnected(options), sockets());
        near.shutdown(Shutdown::Write).unwrap();
        pair.connect(LANE, (near, far));
        let read = pair.submit(LANE, vec![block(0, KIB)]);
        assert_eq!(pair.reader.wait(read.id), Completion::Interrupted);
        // SAFETY: the set is valid for both calls.
        let raised = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigpending(&mut set);
            libc::sigismember(&set, libc::SIGPIPE)
        };
        assert_eq!(raised, 0);
    });
}

#[test]
fn a_port_asleep_in_its_tcp_driver_wakes_for_a_lane_of_another_link() {
    on_each_tcp_driver(|options| {
        let mut any_link = options.clone();
        any_link.link = None;
        let (mut pair, local) = (Pair::unconnected(&any_link), LaneId(1));
        let ((idle, _), (near, _far)) = (Pair::unconnected(options).set_up_lane(), sockets());
        pair.reader.port().attach(LANE, idle, near).unwrap();
        let (near, far) = sockets();
        let hang_up = far.try_clone().unwrap();
        pair.connect(local, (near, far));
        pair.transfer(local, vec![block(0, KIB)]);

        let start = Instant::now();
        let thread = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(100));
            hang_up.shutdown(Shutdown::Both).unwrap();
        });
        pair.reader.poll(PATIENCE);
        thread.join().unwrap();
        assert!(start.elapsed() < PATIENCE && pair.reader.closed.contains_key(&local));
    });
}

/// Makes a system call fail with `EPERM` on this thread, as a container's seccomp profile does.
fn deny(call: libc::c_long) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program is valid, and the kernel copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &program) }, 0);
}

fn on_own_thread(test: impl FnOnce() + Send + 'static) {
    std::thread::spawn(test).join().unwrap();
}

#[test]
fn epoll_takes_over_where_io_uring_is_denied() {
    on_own_thread(|| {
        deny(libc::SYS_io_uring_setup);
        let mut pair = Pair::new(&options(LinkKind::Tcp));
        let description = pair.reader.transport.describe(LinkKind::Tcp).unwrap();
        assert!(description.contains("epoll") && description.contains("seccomp"), "{description}");
        pair.transfer(LANE, vec![block(0, MIB)]);
    });
}

#[test]
fn the_description_says_that_io_uring_is_turned_off() {
    let mut options = options(LinkKind::Tcp);
    options.io_uring = false;
    let description = Transport::new(options).unwrap().describe(LinkKind::Tcp).unwrap();
    assert!(description.contains("epoll") && description.contains("turned off"), "{description}");
}

#[test]
#[ignore = "needs io_uring, which containers deny"]
fn privileged_a_ring_that_fails_leaks_what_it_may_write_and_is_replaced() {
    on_own_thread(|| {
        let mut pair = Pair::new(&options(LinkKind::Tcp));
        let exposed = pair.submit(LANE, vec![block(0, MIB)]);
        pair.reader.poll(Duration::ZERO);
        let unexposed = pair.submit(LANE, vec![block(MIB, MIB)]);
        deny(libc::SYS_io_uring_enter);

        assert!(matches!(pair.reader.wait(exposed.id), Completion::Leaked(_)));
        assert_eq!(exposed.released.try_recv(), Ok(Release::Leaked));
        assert_eq!(pair.wait(&unexposed), Completion::Interrupted);
        pair.poll_until(|pair| pair.server.closed.contains_key(&LANE));

        pair.connect(LaneId(1), sockets());
        pair.transfer(LaneId(1), vec![block(MIB, MIB)]);
    });
}
